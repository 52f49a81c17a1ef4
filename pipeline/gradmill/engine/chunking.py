"""How large a chunk may be: measured first, halved when memory runs out, grown again while it does not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import nn

from gradmill.engine.batches import tensors
from gradmill.engine.devices import allocated_memory, free_memory, peak_memory

_FIRST_ROWS = 4
_PATIENCE = 4  # successes before a chunk grows
_USABLE = 0.6  # of `memory` on an accelerator; the rest is for the reducer's working space
_BACKWARD_ROOM = 1.5  # a backward pass peaks at about this multiple of what its forward pass keeps


def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it reuses smaller ones instead of faulting them in for every chunk."""
    with suppress(RuntimeError):
        torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class Chunker:
    """Chunks are budgeted in input elements, not rows, since lengths vary."""

    def __init__(self, memory: int | None, weight_bytes: int) -> None:
        self.failures = 0
        self._memory = memory
        self._weight_bytes = weight_bytes
        self._budget = 0.0
        self._bytes_per_element = 0.0
        self._transient_per_element = 0.0
        self._limit = float("inf")  # in elements: what failures have taught
        self._share = 1.0
        self._successes = 0
        self._patience = _PATIENCE
        self._has_grown = False
        self._accelerators: list[torch.device] = []
        self._before: list[tuple[int, int]] = []  # each accelerator's bytes and peak as the chunk began
        self._kept_bytes = 0  # by the last forward pass, as the accelerators counted them

    @property
    def measured(self) -> bool:
        return self._bytes_per_element > 0

    def rows(self, left: int, row_elements: float) -> int:
        """How many of the rows that are left go in the next chunk. Chunks come out even, with no small last one."""
        if self.measured:
            fitting = self._budget / self._bytes_per_element
        elif self._memory and self._accelerators:
            fitting = row_elements  # nothing is known yet, and two rows may already be too many
        else:
            fitting = _FIRST_ROWS * row_elements
        most = max(int(min(self._limit, self._share * fitting) / row_elements), 1)
        return -(-left // -(-left // most))

    def use(self, devices: list[torch.device]) -> None:
        """Names the devices of the model. One that has moved is measured afresh."""
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        if accelerators != self._accelerators:
            self._accelerators, self._budget, self._bytes_per_element = accelerators, 0.0, 0.0

    def succeeded(self, elements: float, held_bytes: int, device: torch.device) -> None:
        if not self._budget:
            self._budget = self._first_budget(device)
        estimate = max(held_bytes + self._transient_per_element * elements, _BACKWARD_ROOM * self._kept_bytes)
        self._bytes_per_element = max(estimate / elements, 1)
        self._successes += 1
        if self._successes >= self._patience:
            self._successes = 0
            self._limit *= 1.5
            self._has_grown = self.failures > 0

    def failed(self, elements: float) -> None:
        self.failures += 1
        # Growing straight back into the same wall wastes a chunk each time, so each such failure waits longer.
        if self._has_grown:
            self._patience = min(2 * self._patience, 32)
        self._has_grown = False
        self._successes = 0
        self._limit = elements / 2

    def shrink(self) -> None:
        self._share /= 2

    @contextmanager
    def measuring(self, model: nn.Module, elements: float) -> Iterator[None]:
        """Layers before the first selected parameter leave no trace in the graph, but their outputs take room too."""
        largest = 0

        def note(module: nn.Module, inputs: object, outputs: object) -> None:
            nonlocal largest
            largest = max(largest, sum(t.numel() * t.element_size() for t in tensors(outputs)))

        modules = [] if self.measured else [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
        handles = [module.register_forward_hook(note) for module in modules]
        self._before = [(allocated_memory(device), peak_memory(device)) for device in self._accelerators]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        if handles:
            self._transient_per_element = 3 * largest / elements
        kept = [allocated_memory(device) - held for device, (held, _) in zip(self._accelerators, self._before)]
        self._kept_bytes = max(kept, default=0)

    def check_peak(self) -> None:
        """Corrects an estimate that let the chunk pass `memory`. Only a new peak shows it, as peaks are not reset."""
        for device, (held, earlier_peak) in zip(self._accelerators, self._before):
            peak = peak_memory(device)
            if self._memory and self.measured and peak > earlier_peak and peak - held > self._memory:
                self._share *= 0.8 * self._memory / (peak - held)

    def _first_budget(self, device: torch.device) -> float:
        """The fullest device decides, since any of them may hold most of a chunk."""
        memory = self._memory or float("inf")
        if self._accelerators:
            return max(min(_USABLE * memory, min(map(free_memory, self._accelerators)) / 2), 1)
        _keep_freed_memory()
        # Beyond what amortizes reading the weights, larger chunks only miss a CPU's cache.
        return min(memory, free_memory(device) / 2, max(1 << 26, 4 * self._weight_bytes))
