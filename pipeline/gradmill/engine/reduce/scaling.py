"""Brings factors near 1, so that their squares neither underflow nor overflow in float32.

A CPU checks its results instead, and repeats the rare bad one in float64. On a GPU that check would make the host wait.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Outer, summing_dtype


def magnitudes(values: Tensor) -> Tensor:
    """For each sample, a power of two near its largest value. Dividing by it rounds nothing."""
    axes = tuple(range(1, values.ndim))
    largest = torch.linalg.vector_norm(values, torch.inf, axes, keepdim=True, dtype=summing_dtype(values))
    return largest.clamp_(1e-37, 1e37).div_(torch.frexp(largest).mantissa)


def rescaled(piece: Outer, rows: Tensor | None = None, columns: Tensor | None = None) -> tuple[Outer, Tensor | None]:
    """The piece with its rows and columns times these signs, and in new units: None, or [samples] in float64."""
    left, right, tied = piece.left, piece.right, piece.plus
    if tied and rows is not None and columns is not None:
        signs = rows.expand(len(right), -1).gather(1, tied.index)
        tied = replace(tied, values=tied.values * signs[..., None] * columns[:, None])
    by_row, by_column = (signs if signs is None else signs[:, None] for signs in (rows, columns))
    units = None
    if not right.is_cpu and right.dtype != torch.float16:  # the squares of float16 are always in range
        right_unit = magnitudes(right)
        left_unit = magnitudes(left) if isinstance(left, Tensor) else torch.ones_like(right_unit)
        if tied:
            values = tied.values / left_unit.clamp_(min=2.0**-60)
            right_unit = torch.maximum(right_unit, magnitudes(values))
            tied = replace(tied, values=values.div_(right_unit))
        by_row = left_unit.reciprocal() if by_row is None else by_row / left_unit
        by_column = right_unit.reciprocal() if by_column is None else by_column / right_unit
        units = left_unit.double().mul_(right_unit).flatten()
    if by_row is None or by_column is None:
        return piece, None
    factors = by_row.to(right.dtype).expand(-1, 1, piece.height)

    def blocks() -> Iterator[tuple[int, Tensor]]:
        for start, block in piece.blocks():
            yield start, block * factors[..., start : start + block.shape[2]]

    left = left * factors if isinstance(left, Tensor) else blocks
    return Outer(left, right * by_column.to(right.dtype), piece.height, piece.offset, tied), units
