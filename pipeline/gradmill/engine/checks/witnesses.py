"""Chooses the samples that an audit looks at: those most likely to be wrong, and random ones."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gradmill.engine import batches
from gradmill.engine.devices import fetched
from gradmill.engine.samples import Samples

_MOST_POSITIONS = 4096  # of a row that are looked at for padding
_SURE, _LIKELY, _POSSIBLE = range(3)  # a vector of integers, say, may hold lengths or labels


def signs_of_padding(samples: Samples) -> list[Tensor]:
    """[B] tensors that vary once the samples differ in length. They are cheap enough to be taken of every chunk."""
    return [measure for column in samples.column_values() for _, measure in _measures(column, samples.size, True)]


def extremes(samples: Samples, rows: Sequence[int]) -> tuple[list[int], list[int]]:
    """Among `rows`, the shortest or most padded by each measure in which they differ, and the longest.

    Only the loss function knows what a batch means, so these are guesses. A wrong one costs an audit of one sample.
    """
    found = [pair for column in samples.column_values() for pair in _measures(column, samples.size, False)]
    shortest, longest = [], []
    for measure in fetched([measure for _, measure in sorted(found, key=lambda pair: pair[0])]):
        values = measure.tolist()
        short, long = max(rows, key=values.__getitem__), min(rows, key=values.__getitem__)
        if values[short] != values[long]:
            shortest.append(short)
            longest.append(long)
    return list(dict.fromkeys(shortest)), list(dict.fromkeys(longest))


def at_random(rows: Sequence[int], sizes: Sequence[float], count: int, generator: random.Random) -> list[int]:
    """A nearly saturated sample's gradient is mostly rounding, so the larger half is the better witness."""
    larger = sorted(rows, key=sizes.__getitem__, reverse=True)[: max(len(rows) // 2, count)]
    return generator.sample(larger, min(len(larger), count))


def _measures(column: Any, size: int, quick: bool) -> Iterator[tuple[int, Tensor]]:
    """Each is largest for the shortest sample, and comes with how surely it is about length."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "bif":
        column = torch.from_numpy(column.copy())
    if isinstance(column, Tensor):
        if column.layout != torch.strided or column.shape[:1] != (size,) or not column.numel():
            return
        if column.ndim > 1 and quick and column.is_floating_point():
            # Whichever axis is padded, a row's last entry is padding, or else its first.
            for end in (-1, 0) if column.ndim > 2 else (-1,):
                corner: Any = (slice(None), *[end] * (column.ndim - 1))
                yield _SURE, column[corner].logical_not()
        elif column.ndim > 1:
            yield from _padding(column)
        elif not (column.is_floating_point() or column.is_complex()):
            yield _LIKELY, -column.long()
    elif batches.is_graph(column):
        if hasattr(column, "ptr"):
            yield _SURE, -column.ptr.diff()
    elif type(column) in (list, tuple):
        if len(column) == size:
            yield _LIKELY if isinstance(column[0], int) else _SURE, torch.tensor([-_length(entry) for entry in column])
    elif not isinstance(column, PackedSequence):
        for part in batches.fields(column).values():
            yield from _measures(part, size, quick)


def _padding(column: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Padding is mostly zero or negative, sometimes the id 1, and otherwise whatever a row ends in."""
    lines = _lines(column)
    if column.is_floating_point() or column.is_complex():
        yield _SURE, (lines == 0).sum(1)
    else:
        yield _SURE, (lines <= 0).sum(1)
        yield _LIKELY, (lines == 1).sum(1)
    if column.dtype != torch.bool:
        yield _POSSIBLE, (lines == lines[:, -1:]).sum(1)


def _lines(column: Tensor) -> Tensor:
    """For each sample, one line of entries along each of its axes, since any axis may be the padded one."""
    if column.ndim == 2:
        return column if column.shape[1] <= _MOST_POSITIONS else column[:, -_MOST_POSITIONS:]
    corner: Any = (slice(None), slice(-_MOST_POSITIONS, None), *[0] * (column.ndim - 2))
    return torch.cat([column.movedim(axis, 1)[corner] for axis in range(column.ndim - 1, 0, -1)], 1)


def _length(entry: Any) -> int:
    if isinstance(entry, int):
        return min(abs(entry), 1 << 62)
    elements = sum(tensor.numel() for tensor in batches.tensors(entry))
    return elements or (len(entry) if isinstance(entry, str | bytes | list | tuple) else int(np.size(entry)))
