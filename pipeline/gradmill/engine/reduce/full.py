"""The form `full`: every parameter's gradient, flattened and side by side."""

from collections.abc import Sequence

from torch import Tensor

from gradmill.engine.backward.pieces import Outer, Piece
from gradmill.engine.reduce import squares
from gradmill.engine.reduce.reducer import Reducer, Reduction


class FullReduction(Reduction):
    out: Tensor

    def _take(self, index: int, piece: Piece) -> Tensor:
        target = self.out.narrow(1, self.layout[index].offset + piece.offset, piece.size)
        piece.write(target)
        if isinstance(piece, Outer) and (
            not isinstance(piece.left, Tensor) or squares.gram_cost(piece) > squares.TRIP * piece.size
        ):
            return squares.row_squares(target)
        return squares.piece_squares(piece)

    def _clear_around(self, index: int, pieces: Sequence[Piece]) -> None:
        entry, done = self.layout[index], 0
        for start, end in [*[(piece.offset, piece.offset + piece.size) for piece in pieces], (entry.size, 0)]:
            if start > done:
                self.out[:, entry.offset + done : entry.offset + start] = 0
            done = end


class FullReducer(Reducer):
    reduction = FullReduction
