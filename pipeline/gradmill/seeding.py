"""Makes the user's code draw the same random numbers on every worker."""

import random
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch

_GENERATORS = threading.RLock()  # they are the process's, so one thread at a time may seed them


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(value)


def gpu_generators(devices: Iterable["torch.device"]) -> list["torch.Generator"]:
    import torch

    return [torch.cuda.default_generators[device.index] for device in devices if device.type == "cuda"]


@contextmanager
def seeded(value: int = 0, devices: Iterable["torch.device"] = ()) -> Iterator[None]:
    """Leaves the generators as they were. Another thread that asks for them meanwhile waits."""
    import torch

    with _GENERATORS:
        python_state, numpy_state = random.getstate(), np.random.get_state()
        states = [(each, each.get_state()) for each in (torch.default_generator, *gpu_generators(devices))]
        seed(value)
        for generator, _ in states[1:]:
            generator.manual_seed(value)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            for generator, state in states:
                generator.set_state(state)
