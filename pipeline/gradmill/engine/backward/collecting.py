"""Holds a tensor's pieces until all its uses have been heard from.

A loop of thousands of steps gives as many small pieces. Kept apart, they would each pin a hole in the heap.
"""

from collections.abc import Sequence

from gradmill.engine.backward.pieces import Dense, Outer, Piece, fewer, formed

_MANY = 64


def collect(held: list[Piece], pieces: Sequence[Piece]) -> None:
    for piece in pieces:
        held.append(piece)
        if len(held) > 1 and isinstance(piece, Dense):
            held[-2:] = fewer(held[-2:])
        if len(held) % _MANY == 0:
            held[:] = fewer([_smallest(joined) for joined in fewer(held)])


def _smallest(piece: Piece) -> Piece:
    """The formed matrix, once its factors have outgrown it."""
    if isinstance(piece, Outer) and piece.right.shape[1] * (piece.height + piece.width) > piece.size:
        return Dense(formed([piece], piece.offset, piece.size), piece.offset)
    return piece
