"""Each sample's dot products with some directions, and its self-influence, without ever holding its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import IndexedRows
from gradmill.engine.layout import Layout
from gradmill.engine.reduce.matrices import (
    Bases,
    Matrices,
    MatrixReduction,
    derived_spec,
    distinct_rows,
    matrix_shape,
    rotated,
    single_product,
    squared_norms,
    summed,
)
from gradmill.engine.reduce.reducer import Reducer

_FEW_DIRECTIONS = 16  # up to so many, a single outer product is not worth forming


class _Dotting(MatrixReduction):
    reducer: "QueryDots"
    out: Tensor

    def __init__(self, reducer: "QueryDots", count: int, out: Tensor) -> None:
        super().__init__(reducer, count, out.zero_())

    def _has_row_basis(self, index: int) -> bool:
        return self.reducer.bases[index].rows is not None

    def _take_matrices(self, index: int, matrices: Matrices) -> Tensor:
        matrices = rotated(matrices, self.reducer.bases[index])
        directions = self.reducer.directions[index]
        inverse = None if self.reducer.inverses is None else self.reducer.inverses[index]
        found = directions.new_zeros(1 + len(directions), self.count)
        own, dots = found[0], found[1:]
        squares: list[Tensor] = []
        if (factors := single_product(matrices)) and len(directions) <= _FEW_DIRECTIONS:
            left, right = factors
            for dot, direction in zip(dots, directions):
                dot += (left @ direction).mul_(right).sum(1)
            if inverse is not None:
                own += (left.square() @ inverse).mul_(right.square()).sum(1)
        elif isinstance(matrices, IndexedRows):
            lookups = distinct_rows(matrices)
            for dot, direction in zip(dots, directions):
                dot += direction[lookups.index].mul_(lookups.values).sum((1, 2))
            if inverse is not None:
                own += inverse[lookups.index].mul_(lookups.values.square()).sum((1, 2))
        else:
            for rows, band in self._bands(matrices, squares):
                dots.addmm_(directions[:, rows].flatten(1), band.flatten(1).T)
                if inverse is not None:
                    own += band.flatten(1).square() @ inverse[rows].flatten()
        self.out[:, : len(found)] += found.T.to(self.out.device)
        return summed(squares) if squares else squared_norms(matrices)


class QueryDots(Reducer):
    """A row is the sample's self-influence, and then its dot product with each of at most `most` directions.

    The gradient is first rotated into `bases`. Its self-influence is the sum of its squares times `inverses`, and is
    zero without those.
    """

    reduction = _Dotting

    def __init__(self, layout: Layout, most: int, bases: Sequence[Bases] | None = None) -> None:
        super().__init__(layout, derived_spec(1 + most))
        self.bases = bases or [Bases()] * len(layout)
        self.inverses: Sequence[Tensor] | None = None
        self.directions: list[Tensor] = []
        self.forget_directions()

    def aim(self, directions: Tensor) -> None:
        """Takes the directions as rows, laid out as a full gradient is."""
        self.directions = [
            directions[:, entry.offset : entry.offset + entry.size]
            .unflatten(1, matrix_shape(entry.shape))
            .to(parameter.device)
            for entry, parameter in zip(self.layout, self.layout.parameters)
        ]

    def forget_directions(self) -> None:
        self.aim(torch.empty(0, self.layout.width, dtype=self.layout.dtype, device=self.layout.device))
