"""How large a chunk may be: measured first, halved when memory runs out, grown again while it does not."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

from gradmill.engine.batches import tensors

_FIRST_ROWS = 4
_PATIENCE = 4  # successes before a chunk grows


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    limits = [1 << 32]  # where the system does not say
    with suppress(OSError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        limits = [1024 * int(next(line for line in lines if line.startswith("MemAvailable")).split()[1])]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) // 2)
    return min(limits)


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

    @property
    def measured(self) -> bool:
        return self._bytes_per_element > 0

    def rows(self, left: int, row_elements: float) -> int:
        """How many of the rows that are left go in the next chunk. Chunks come out even, with no small last one."""
        fitting = self._budget / self._bytes_per_element if self.measured else _FIRST_ROWS * row_elements
        most = max(int(min(self._limit, self._share * fitting) / row_elements), 1)
        return -(-left // -(-left // most))

    def succeeded(self, elements: float, held_bytes: int, device: torch.device) -> None:
        if not self._budget:
            self._budget = min(self._memory or float("inf"), free_memory(device) / 2)
            if device.type == "cpu":  # beyond what amortizes reading the weights, larger chunks only miss the cache
                self._budget = min(self._budget, max(1 << 26, 4 * self._weight_bytes))
                _keep_freed_memory()
        self._bytes_per_element = max(held_bytes / elements + self._transient_per_element, 1)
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
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        if handles:
            self._transient_per_element = 3 * largest / elements
