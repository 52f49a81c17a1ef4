"""Makes the user's code draw the same random numbers on every worker."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_GENERATORS = threading.RLock()  # they are the process's, so one thread at a time may seed them


def seed(value: int) -> None:
    random.seed(value)
    np.random.seed(value)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(value)


@contextmanager
def seeded(value: int = 0) -> Iterator[None]:
    """Leaves the generators as they were. Another thread that asks for them meanwhile waits."""
    import torch

    with _GENERATORS:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        seed(value)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
