"""Random numbers that a forward pass draws even in eval mode, as the loss of a VAE or of a diffusion model does.

Such a model runs one sample at a time, each from a seed of its own. A sample then draws the same numbers when it is run
again, in an audit too, and its neighbours have no say in them.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gradmill.engine.samples import Samples
from gradmill.seeding import gpu_generators, seeded

_SEEDS = 2**32


class Draws:
    def __init__(self) -> None:
        self.occur = False
        self.matter = False  # some models draw a number that only their training mode reads
        self.batch_seed: int | None = None  # is taken from torch's generator when a batch first needs it
        self.last_states: list[bytes] = []  # of the generators, after the last pass
        self._is_studying = False

    def seeding(self, samples: Samples, devices: Sequence[torch.device]) -> AbstractContextManager[None]:
        """For one pass. A batch with a `draw_seed` chooses that of its first sample itself."""
        if not self.occur or self._is_studying:
            return nullcontext()
        if (seed := getattr(samples.batch, "draw_seed", None)) is None:
            if self.batch_seed is None:
                self.batch_seed = int(torch.randint(_SEEDS, (), device="cpu"))
            seed = (self.batch_seed + samples.places[0]) % _SEEDS
        return self._seeded(seed, devices)

    @contextmanager
    def _seeded(self, seed: int, devices: Sequence[torch.device]) -> Iterator[None]:
        with seeded(seed, devices):
            yield
            self.last_states = _states([torch.default_generator, *gpu_generators(devices)])

    @contextmanager
    def studying(self, devices: Sequence[torch.device]) -> Iterator[None]:
        """Every study of the model draws the same numbers, and leaves the caller's generators as they were."""
        self._is_studying = True
        try:
            with seeded(0, devices):
                yield
        finally:
            self._is_studying = False

    @contextmanager
    def noticing(self, devices: Sequence[torch.device]) -> Iterator[None]:
        """For draws that only some samples make. Beside a GPU, the host's generator may be another thread's."""
        on_host = all(device.type == "cpu" for device in devices)
        generators = [torch.default_generator] if on_host else gpu_generators(devices)
        before = _states(generators)
        yield
        if not self.occur and _states(generators) != before:
            self.occur = self.matter = True


class DrawWatch(TorchFunctionMode):
    """Tells whether one pass draws random numbers, and whether it goes on to use them."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._generators = [torch.default_generator, *gpu_generators(devices)]
        self._drawn: list[Tensor] = []
        self._uses_them = False
        self._expected, self._others = _states(self._generators), _other_states()

    @property
    def draws_occur(self) -> bool:
        return bool(self._drawn) or self.draws_matter

    @property
    def draws_matter(self) -> bool:
        """What TorchScript, NumPy or Python has drawn cannot be followed, and is taken to matter."""
        return self._uses_them or _states(self._generators) != self._expected or _other_states() != self._others

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._uses_them:
            return function(*args, **(kwargs or {}))
        reads_a_draw = self._drawn and any(
            leaf is drawn for leaf in tree_leaves((args, kwargs)) for drawn in self._drawn
        )
        self._uses_them = bool(reads_a_draw) or _states(self._generators) != self._expected
        result = function(*args, **(kwargs or {}))
        if (states := _states(self._generators)) != self._expected:
            self._expected = states
            if isinstance(result, Tensor) and result.ndim == 0 and not result.requires_grad:
                self._drawn.append(result)
            else:
                self._uses_them = True
        return result


def _states(generators: Sequence[torch.Generator]) -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in generators]


def _other_states() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position
