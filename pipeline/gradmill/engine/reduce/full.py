"""The form `full`: every parameter's gradient, flattened and side by side."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, Outer, Piece, leading
from gradmill.engine.reduce import costs
from gradmill.engine.reduce.reducer import Reducer
from gradmill.engine.reduce.stacking import StackingReduction


class FullReduction(StackingReduction):
    out: Tensor

    def _offer(self, index: int, piece: Piece) -> None:
        target = self.out.narrow(1, self.layout[index].offset + piece.offset, piece.size)
        if (device := leading(piece).device) == target.device:
            piece.write(target)
        else:
            rows = torch.empty_like(target, device=device)
            piece.write(rows)
            target.copy_(rows)
        if isinstance(piece, Outer) and (
            not isinstance(piece.left, Tensor) or costs.gram(piece) > costs.trip(piece.right) * piece.size
        ):
            piece = Dense(target, piece.offset)  # reading the result costs less than the factors' Gram matrices
        super()._offer(index, piece)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        entry, done = self.layout[index], 0
        for start, end in [*[(piece.offset, piece.offset + piece.size) for piece in pieces], (entry.size, 0)]:
            if start > done:
                self.out[:, entry.offset + done : entry.offset + start].zero_()
            done = end


class FullReducer(Reducer):
    reduction = FullReduction
