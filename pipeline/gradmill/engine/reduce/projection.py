"""A random linear map from a gradient to `dim` numbers that keeps dot products, without bias.

A parameter is seen as a matrix. Its element (i, j) is added, with the sign `row_sign[i] * column_sign[j]`, to number
`(shift + i * pitch + j) % dim`. The pitch is coprime to `dim`, so a heavy row or column spreads without colliding with
itself. The sketch of an outer product is then the circular convolution of its two factors, and needs no forming.
"""

import hashlib
from functools import lru_cache
from itertools import count
from math import gcd, prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Outer
from gradmill.spec import Sketch


class Projection:
    """One parameter's part of a sketch. Its methods add to `out`, which is [samples, dim]."""

    def __init__(self, sketch: Sketch, name: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device):
        self.dim = sketch.dim
        # Stacked experts are matrices one below the other; a convolution has a row for each output channel.
        self.width = 1 if len(shape) < 2 else shape[2] if len(shape) == 3 and shape[2] >= 32 else prod(shape[1:])
        self.width = max(self.width, 1)
        self.pitch = next(pitch for pitch in count(self.width) if gcd(pitch, self.dim) == 1)
        height = prod(shape) // self.width
        numbers = _random_numbers(f"{sketch.seed}:{name}", 1 + self.width + height)
        self.shift = int(numbers[0] % np.uint64(self.dim))
        signs = torch.from_numpy(1.0 - 2.0 * (numbers[1:] >> np.uint64(63))).to(device, dtype)
        self.column_signs, self.row_signs = signs[: self.width], signs[self.width :]

    def fits(self, piece: Outer | IndexedRows) -> bool:
        return piece.width == self.width and piece.offset % self.width == 0

    def add_dense(self, out: Tensor, piece: Dense) -> None:
        first, before = divmod(piece.offset, self.width)
        values, after = piece.values, -(piece.offset + piece.size) % self.width
        if before or after:
            values = F.pad(values, (before, after))
        matrices = values.unflatten(1, (-1, self.width))
        spaced = values.new_empty(*matrices.shape[:2], self.pitch)
        if self.pitch > self.width:
            spaced[:, :, self.width :] = 0
        signs = torch.outer(self.row_signs[first : first + matrices.shape[1]], self.column_signs)
        torch.mul(matrices, signs, out=spaced[:, :, : self.width])
        _wrap(out, spaced.flatten(1), self.shift + first * self.pitch)

    def add_rows(self, out: Tensor, piece: IndexedRows) -> None:
        rows = piece.index + piece.offset // self.width
        places = (self.shift + rows * self.pitch)[..., None] % self.dim + torch.arange(self.width, device=out.device)
        values = piece.values * self.row_signs[rows][..., None] * self.column_signs
        unwrapped = out.new_zeros(len(out), self.dim + self.width)
        _wrap(out, unwrapped.scatter_add_(1, places.flatten(1), values.flatten(1)), 0)

    def fold_block(self, folded: Tensor, first_row: int, left: Tensor) -> None:
        """Adds a block of a left factor to `folded`, [samples, steps, dim]: rows `dim` apart land alike."""
        done = 0
        while done < left.shape[2]:
            row = first_row + done
            length = min(self.dim - row % self.dim, left.shape[2] - done)
            folded.narrow(2, row % self.dim, length).addcmul_(
                left.narrow(2, done, length), self.row_signs[row : row + length]
            )
            done += length

    def add_outer(self, out: Tensor, piece: Outer, folded: Tensor | None) -> None:
        """`folded` stands in for a left factor that is taller than `dim`, or that comes in blocks."""
        first = 0 if folded is not None else piece.offset // self.width
        left = piece.left if folded is None else folded
        assert isinstance(left, Tensor)
        places = _places(self.shift + first * self.pitch, self.pitch, left.shape[2], self.dim, out.device)
        samples, steps, _ = left.shape
        most = max((1 << 17 if out.is_cpu else 1 << 26) // self.dim, 1)
        some_steps, some_samples = min(steps, most), max(most // steps, 1)
        spread = out.new_zeros(2, min(some_samples, samples), some_steps, self.dim)
        spectrum = out.new_zeros(samples, self.dim // 2 + 1, dtype=out.dtype.to_complex())
        for sample in range(0, samples, some_samples):
            for step in range(0, steps, some_steps):
                part = slice(sample, sample + some_samples), slice(step, step + some_steps)
                rows, columns = left[part], piece.right[part]
                both = spread[:, : rows.shape[0], : rows.shape[1]]
                if folded is None:
                    rows = rows * self.row_signs[first : first + piece.height]
                both[0].scatter_(2, places.expand_as(rows), rows)
                if self.width <= self.dim:
                    torch.mul(columns, self.column_signs, out=both[1, :, :, : self.width])
                else:
                    _wrap(both[1].zero_(), columns * self.column_signs, 0)
                spectra = torch.fft.rfft(both)
                spectrum[part[0]] += spectra[0].mul_(spectra[1]).sum(1)
        out += torch.fft.irfft(spectrum, self.dim)


@lru_cache(maxsize=4096)
def _places(start: int, pitch: int, length: int, dim: int, device: torch.device) -> Tensor:
    return (start + torch.arange(length, device=device) * pitch) % dim


def _wrap(out: Tensor, values: Tensor, start: int) -> None:
    """Adds `values[..., k]` to `out[..., (start + k) % dim]`."""
    dim, length = out.shape[-1], values.shape[-1]
    head = min(dim - start % dim, length)
    out.narrow(-1, start % dim, head).add_(values[..., :head])
    turns, tail = divmod(length - head, dim)
    if turns:
        out += values[..., head : length - tail].unflatten(-1, (turns, dim)).sum(-2)
    if tail:
        out[..., :tail] += values[..., length - tail :]


def _random_numbers(key: str, length: int) -> np.ndarray:
    """SplitMix64 from a hash of the key: integer arithmetic that no library version can change."""
    seed = int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little")
    x = np.uint64(seed) + np.arange(1, length + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
