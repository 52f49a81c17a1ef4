"""Reducers that sum over samples, for the two passes that fit a Kronecker-factored curvature."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import IndexedRows, Outer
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
from gradmill.engine.reduce.reducer import Reducer, Reduction

_PANEL = 128
SumKey = tuple[int, str]  # a parameter's index, and which of its sums


class SummingReducer(Reducer):
    """Sums one batch at a time, since the engine may run a chunk twice or leave it half-way.

    The caller keeps `sums` only if every row of the batch was good and `rows_started` is the batch's size.
    """

    def __init__(self, layout: Layout, shapes: Mapping[SumKey, tuple[int, int]]) -> None:
        super().__init__(layout, derived_spec(0))
        self.sums = {
            key: torch.zeros(shape, dtype=layout.dtype, device=layout.parameters[key[0]].device)
            for key, shape in shapes.items()
        }
        self.rows_started = 0
        self.weights = torch.empty(0)  # of the samples in the coming chunk, which the loss function sets

    def begin_batch(self) -> None:
        self.rows_started = 0
        for total in self.sums.values():
            total.zero_()

    def start(self, count: int, out: Tensor | None = None) -> Reduction:
        self.rows_started += count
        return super().start(count, out)


class _Summing(MatrixReduction):
    reducer: SummingReducer

    def __init__(self, reducer: SummingReducer, count: int, out: Tensor | None) -> None:
        super().__init__(reducer, count, out)
        self._weights = reducer.weights

    def add_sample(self, sample: int, gradients: Sequence[Tensor | None]) -> None:
        self.reducer.weights = self._weights[sample : sample + 1]
        self.reducer.rows_started -= 1  # it is about to be started again, as a chunk of its own
        super().add_sample(sample, gradients)

    def _weights_for(self, index: int) -> Tensor:
        return self._weights.to(self.layout.parameters[index].device, self.layout.dtype)


class _SummingSides(_Summing):
    def _has_row_basis(self, index: int) -> bool:
        return (index, "rows") in self.reducer.sums

    def _take_matrices(self, index: int, matrices: Matrices) -> Tensor:
        weights = self._weights_for(index)[:, None, None]
        if (total := self.reducer.sums.get((index, "columns"))) is not None:
            _add_column_products(total, matrices, weights)
        if (total := self.reducer.sums.get((index, "rows"))) is not None:
            _add_column_products(total, _transposed(matrices), weights)
        return squared_norms(matrices)


class SideSums(SummingReducer):
    """For each matrix G, the lower triangles of `G @ G.T` as "rows" and of `G.T @ G` as "columns"."""

    reduction = _SummingSides

    def __init__(self, layout: Layout, sides: Mapping[SumKey, int]) -> None:
        super().__init__(layout, {key: (size, size) for key, size in sides.items()})


class _SummingSquares(_Summing):
    reducer: "MomentSums"

    def _has_row_basis(self, index: int) -> bool:
        return self.reducer.bases[index].rows is not None

    def _take_matrices(self, index: int, matrices: Matrices) -> Tensor:
        total, weights = self.reducer.sums[index, "moment"], self._weights_for(index)
        matrices = rotated(matrices, self.reducer.bases[index])
        if factors := single_product(matrices):
            total.addmm_(factors[0].square().T * weights, factors[1].square())
        elif isinstance(matrices, IndexedRows):
            lookups = distinct_rows(matrices)
            terms = lookups.values.square_().mul_(weights[:, None, None])
            total.index_add_(0, lookups.index.flatten(), terms.flatten(0, 1))
        else:
            squares: list[Tensor] = []
            for rows, band in self._bands(matrices, squares):
                total[rows].view(1, -1).addmm_(weights[None], band.flatten(1).square())
            return summed(squares)
        return squared_norms(matrices)


class MomentSums(SummingReducer):
    """The square of each element of each matrix, after it is rotated into its bases."""

    reduction = _SummingSquares

    def __init__(self, layout: Layout, bases: Sequence[Bases]) -> None:
        super().__init__(layout, {(index, "moment"): matrix_shape(entry.shape) for index, entry in enumerate(layout)})
        self.bases = bases


def _transposed(matrices: Matrices) -> Matrices:
    if isinstance(matrices, Tensor):
        return matrices.mT
    assert isinstance(matrices, Outer) and isinstance(matrices.left, Tensor)
    return Outer.of(matrices.right, matrices.left)


def _add_column_products(total: Tensor, matrices: Matrices, weights: Tensor) -> None:
    """Adds each weighted `G.T @ G`. From factors, that is `right.T @ (left @ left.T) @ right`."""
    if isinstance(matrices, Outer):
        right = torch.cat([matrices.right, matrices.plus.values], 1) if matrices.plus else matrices.right
        gram = _left_gram(matrices).mul_(weights)
        weighted = gram * right if right.shape[1] == 1 else gram @ right
    else:
        right = matrices if isinstance(matrices, Tensor) else distinct_rows(matrices).values
        weighted = right * weights
    weighted, right = weighted.flatten(0, 1), right.flatten(0, 1)
    panel = _PANEL if total.is_cpu else len(total)  # a CPU gains by skipping the upper triangle
    for start in range(0, len(total), panel):
        stop = start + panel
        total[start:stop, :stop].addmm_(weighted[:, start:stop].T, right[:, :stop])


def _left_gram(piece: Outer) -> Tensor:
    """`left @ left.T` for each sample, where a tied embedding's lookups are further one-hot rows of `left`."""
    count, steps, _ = piece.right.shape
    tied = piece.plus
    gram = piece.right.new_zeros(count, steps, steps)
    crossed = piece.right.new_zeros(count, steps, tied.index.shape[1] if tied else 0)
    for start, block in piece.blocks():
        gram.baddbmm_(block, block.mT)
        if tied:
            column = (tied.index - start).clamp(0, block.shape[2] - 1)
            inside = (column == tied.index - start)[:, None]
            crossed += block.gather(2, column[:, None].expand_as(crossed)) * inside
    if not tied:
        return gram
    same_row = (tied.index[:, :, None] == tied.index[:, None]).to(gram.dtype)
    return torch.cat([torch.cat([gram, crossed], 2), torch.cat([crossed.mT, same_row], 2)], 1)
