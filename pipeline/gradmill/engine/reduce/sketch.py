"""The form `sketch`: a short random projection of the gradient that keeps dot products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Outer, Piece, formed, leading
from gradmill.engine.layout import Layout
from gradmill.engine.reduce import costs, squares
from gradmill.engine.reduce.folding import Folding
from gradmill.engine.reduce.projection import Projection
from gradmill.engine.reduce.reducer import Reducer
from gradmill.engine.reduce.stacking import StackingReduction
from gradmill.spec import GradientSpec


class SketchReduction(StackingReduction):
    reducer: "SketchReducer"
    out: Tensor

    def __init__(self, reducer: "SketchReducer", count: int, out: Tensor) -> None:
        super().__init__(reducer, count, out.zero_())
        self._sums = {out.device: out}  # each device adds to sketches of its own

    def flush(self) -> None:
        super().flush()
        for device in self._sums.keys() - {self.out.device}:
            self.out += self._sums.pop(device).to(self.out.device)

    def _thin_factors(self, piece: Piece) -> tuple[Tensor, ...]:
        return ()

    def _workspace(self) -> int:
        return self.out.numel()

    def _take_stack(self, indices: Sequence[int], piece: Piece) -> Tensor:
        device = leading(piece).device
        if device not in self._sums:
            self._sums[device] = torch.zeros_like(self.out, device=device)
        projections = [self.reducer.projection(index, device) for index in indices]
        folding = Folding(projections, piece, self._sums[device], self._tile(piece))
        found = _add_outer(folding, piece) if isinstance(piece, Outer) else _add_values(folding, piece)
        folding.finish()
        return found


def _add_values(folding: Folding, piece: Dense | IndexedRows) -> Tensor:
    if isinstance(piece, IndexedRows) and folding.fits(piece):
        folding.add_rows(piece)
    else:
        piece = Dense(formed([piece], piece.offset, piece.size), piece.offset)
        folding.add_dense(piece)
    return squares.piece_squares(piece, folding.tile)


def _add_outer(folding: Folding, piece: Outer) -> Tensor:
    if not folding.fits(piece):
        total = piece.right.new_zeros(len(piece.right), dtype=torch.float64)
        for samples, tile in piece.tiles(folding.tile):
            folding.add_dense(tile, samples)
            total[samples].add_(squares.row_squares(tile.values))
        return total
    if costs.gram(piece) + costs.convolving(piece, folding.dim) < costs.forming(piece) + costs.folding(piece):
        return folding.add_by_convolving(piece)
    return folding.add_by_forming(piece)


class SketchReducer(Reducer):
    reduction = SketchReduction

    def __init__(self, layout: Layout, spec: GradientSpec) -> None:
        super().__init__(layout, spec)
        self._projections: dict[tuple[int, torch.dtype, torch.device], Projection] = {}

    def projection(self, index: int, device: torch.device | None = None) -> Projection:
        assert self.spec.sketch
        key = index, self.layout.dtype, device or self.layout.device
        if key not in self._projections:
            entry = self.layout[index]
            name = self.spec.names[index] if self.spec.names else entry.name
            self._projections[key] = Projection(self.spec.sketch, name, entry.shape, *key[1:])
        return self._projections[key]
