"""On a CPU, the norms of many small pieces are taken in one go: each call of torch's costs more than their sums."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, Outer, Piece
from gradmill.engine.reduce.squares import LARGEST, LONGEST_SUM, SMALLEST, piece_squares


def thin_factors(piece: Piece) -> tuple[Tensor, ...]:
    """The vectors whose norms multiply to a piece's, if it is one short vector or one outer product of two."""
    if isinstance(piece, Dense):
        return (piece.values,) if piece.size <= LONGEST_SUM else ()
    if isinstance(piece, Outer) and isinstance(piece.left, Tensor) and not piece.plus:
        _, steps, width = piece.right.shape
        return (piece.left, piece.right) if steps == 1 and max(piece.height, width) <= LONGEST_SUM else ()
    return ()


@torch.no_grad()
def thin_squares(pieces: Sequence[Piece], factors: Sequence[tuple[Tensor, ...]]) -> Sequence[Tensor]:
    """Each piece's squared norms, from its `thin_factors`."""
    vectors = [factor.numpy().reshape(factor.shape[0], -1) for some in factors for factor in some]
    squares = np.array([np.einsum("ij,ij->i", vector, vector) for vector in vectors], dtype=np.float64)
    if not SMALLEST**2 < squares.min() <= squares.max() < LARGEST**2:
        doubtful = ~((squares > SMALLEST**2) & (squares < LARGEST**2))
        if any(vector[rows].any() for vector, rows in zip(vectors, doubtful)):  # a row of zeros is exact
            return [piece_squares(piece) for piece in pieces]
    rows = iter(squares)
    return [torch.from_numpy(next(rows) * next(rows) if len(some) == 2 else next(rows)) for some in factors]
