"""Rows of a preconditioned gradient, full or sketched. The norms stay those of the plain gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Piece
from gradmill.engine.layout import Layout
from gradmill.engine.reduce.matrices import (
    Bases,
    Matrices,
    MatrixReduction,
    derived_spec,
    matrix_shape,
    rotated,
    squared_norms,
    summed,
)
from gradmill.engine.reduce.reducer import Reducer, reducer_for
from gradmill.spec import GradientSpec

_ADAM_EPSILON = 1e-8  # beneath the root, as in LESS


@dataclass
class Rescaling:
    """Rotates a parameter's matrix into its bases, and multiplies each element by a factor of its own."""

    bases: Bases
    factors: Tensor

    def __call__(self, rows: slice, band: Tensor) -> Tensor:
        return band * self.factors[rows]


class AdamUpdate(NamedTuple):
    """The direction of Adam's next step, if a sample were the whole batch. Its averages are matrices."""

    average: Tensor
    average_square: Tensor
    betas: tuple[float, float]
    bases: Bases = Bases()

    def __call__(self, rows: slice, band: Tensor) -> Tensor:
        first, second = self.betas
        roots = torch.addcmul(self.average_square[rows] * second + _ADAM_EPSILON, band, band, value=1 - second).sqrt_()
        return torch.add(self.average[rows] * first, band, alpha=1 - first).div_(roots)


Preconditioner = Rescaling | AdamUpdate  # of one parameter


class _Preconditioning(MatrixReduction):
    reducer: "PreconditionedRows"
    out: Tensor

    def __init__(self, reducer: "PreconditionedRows", count: int, out: Tensor) -> None:
        super().__init__(reducer, count, out)
        self._sketching = reducer.sketcher.start(count, out) if reducer.sketcher else None

    def finish(self) -> Tensor:
        norms = super().finish()
        if self._sketching:
            self._sketching.finish()
        return norms

    def _has_row_basis(self, index: int) -> bool:
        return self.reducer.preconditioners[index].bases.rows is not None

    def _take_matrices(self, index: int, matrices: Matrices) -> Tensor:
        preconditioner = self.reducer.preconditioners[index]
        matrices = rotated(matrices, preconditioner.bases)
        if isinstance(matrices, IndexedRows) and isinstance(preconditioner, Rescaling):
            self._put(index, replace(matrices, values=matrices.values * preconditioner.factors[matrices.index]))
            return squared_norms(matrices)
        squares: list[Tensor] = []
        for rows, band in self._bands(matrices, squares):
            self._put(index, Dense(preconditioner(rows, band).flatten(1), rows.start * band.shape[2]))
        return summed(squares)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        """The loss did not use this parameter. Adam's momentum still moves it."""
        if self.layout[index].size:
            zero = torch.zeros((), dtype=self.layout.dtype, device=self.layout.parameters[index].device)
            self._take_matrices(index, zero.expand(self.count, *matrix_shape(self.layout[index].shape)))

    def _put(self, index: int, piece: Dense | IndexedRows) -> None:
        if self._sketching:
            self._sketching.add(index, [piece])
        else:
            target = self.out.narrow(1, self.layout[index].offset + piece.offset, piece.size)
            piece.to(target.dtype, target.device).write(target)


class PreconditionedRows(Reducer):
    reduction = _Preconditioning

    def __init__(self, layout: Layout, spec: GradientSpec, preconditioners: Sequence[Preconditioner]) -> None:
        super().__init__(layout, derived_spec(spec.width(layout.width)))
        self.preconditioners = preconditioners
        self.sketcher = reducer_for(layout, spec) if spec.sketch else None
