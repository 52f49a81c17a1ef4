"""A random linear map from a gradient to `dim` numbers that keeps dot products, without bias.

A parameter is seen as a matrix. Its element (i, j) is added, with the sign `row_sign[i] * column_sign[j]`, to number
`(shift + i * pitch + j) % dim`. The pitch is coprime to `dim`, so a heavy row or column spreads without colliding with
itself. The sketch of an outer product is then the circular convolution of its two factors, and needs no forming.
"""

import hashlib
from itertools import count
from math import gcd, prod

import numpy as np
import torch

from gradmill.spec import Sketch


class Projection:
    """One parameter's part of a sketch."""

    def __init__(self, sketch: Sketch, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device):
        self.dim = sketch.dim
        # Stacked experts are matrices one below the other; a convolution has a row for each output channel.
        self.width = 1 if len(shape) < 2 else shape[2] if len(shape) == 3 and shape[2] >= 32 else prod(shape[1:])
        self.width = max(self.width, 1)
        self.pitch = next(pitch for pitch in count(self.width) if gcd(pitch, self.dim) == 1)
        height = prod(shape) // self.width
        numbers = _random_numbers(f"{sketch.seed}:{name}", 1 + self.width + height)
        self.shift = int(numbers[0] % np.uint64(self.dim))
        signs = torch.from_numpy(1.0 - 2.0 * (numbers[1:] >> np.uint64(63))).to(dtype).to(device, non_blocking=True)
        self.column_signs, self.row_signs = signs[: self.width], signs[self.width :]


def _random_numbers(key: str, length: int) -> np.ndarray:
    """SplitMix64 from a hash of the key: integer arithmetic that no library version can change."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    x = np.uint64(seed) + np.arange(1, length + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
