"""The form `sketch`: a short random projection of the gradient that keeps dot products."""

from functools import partial

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Piece, formed
from gradmill.engine.layout import Layout
from gradmill.engine.reduce import squares
from gradmill.engine.reduce.projection import Projection
from gradmill.engine.reduce.reducer import Reducer, Reduction
from gradmill.spec import GradientSpec


class SketchReduction(Reduction):
    reducer: "SketchReducer"
    out: Tensor

    def __init__(self, reducer: "SketchReducer", count: int, out: Tensor) -> None:
        super().__init__(reducer, count, out.zero_())

    def _take(self, index: int, piece: Piece) -> Tensor:
        projection, out = self.reducer.projection(index), self.out
        if isinstance(piece, IndexedRows) and not projection.fits(piece):
            piece = Dense(formed([piece], piece.offset, piece.size), piece.offset)
        if isinstance(piece, Dense):
            projection.add_dense(out, piece)
            return squares.piece_squares(piece)
        if isinstance(piece, IndexedRows):
            projection.add_rows(out, piece)
            return squares.piece_squares(piece)

        steps = piece.right.shape[1]
        convolving = squares.gram_cost(piece) + steps * (25 * projection.dim + piece.height) * squares.TRIP
        if not projection.fits(piece) or convolving > squares.forming_cost(piece) + 3 * squares.TRIP * piece.size:
            return squares.formed_squares(piece, lambda samples, tile: projection.add_dense(out[samples], tile))
        folded, first_row = None, piece.offset // piece.width
        if piece.height > projection.dim or not isinstance(piece.left, Tensor):
            folded = out.new_zeros(self.count, steps, projection.dim)
            fold = partial(projection.fold_block, folded)
            found = squares.gram_squares(piece, lambda start, left: fold(first_row + start, left))
        else:
            found = squares.gram_squares(piece)
        projection.add_outer(out, piece, folded)
        if piece.plus:
            projection.add_rows(out, piece.plus)
        return found


class SketchReducer(Reducer):
    reduction = SketchReduction

    def __init__(self, layout: Layout, spec: GradientSpec) -> None:
        super().__init__(layout, spec)
        self._projections: dict[tuple[int, torch.dtype, torch.device], Projection] = {}

    def projection(self, index: int) -> Projection:
        assert self.spec.sketch
        key = index, self.layout.dtype, self.layout.device
        if key not in self._projections:
            entry = self.layout[index]
            name = self.spec.names[index] if self.spec.names else entry.name
            self._projections[key] = Projection(self.spec.sketch, name, entry.shape, *key[1:])
        return self._projections[key]
