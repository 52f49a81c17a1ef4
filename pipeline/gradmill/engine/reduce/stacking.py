"""Pieces of one shape wait for each other, and are reduced together across layers.

On a device, reducing a piece takes some twenty launches whatever its size, and the host can issue only so many. On a
CPU, a piece is best reduced while it is in the cache, so only the norms of small ones wait.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, Outer, Piece, disjoint, leading
from gradmill.engine.reduce import costs
from gradmill.engine.reduce.reducer import Reducer, Reduction
from gradmill.engine.reduce.squares import piece_squares
from gradmill.engine.reduce.thin import thin_factors, thin_squares

# A piece of so many numbers keeps a GPU busy alone, and is not worth copying into a stack.
_LARGE = 1 << 24
_ROOMIEST = 1 << 28
_THIN = "thin"  # the kind of all the pieces that wait on a CPU


@dataclass
class _Queue:
    indices: list[int] = field(default_factory=list)  # of the pieces' parameters
    pieces: list[Piece] = field(default_factory=list)
    factors: list[tuple[Tensor, ...]] = field(default_factory=list)
    elements: int = 0

    def stacked(self) -> Piece:
        """The pieces as one, joined along the samples' axis. The queue lets go of them."""
        first = self.pieces[0]
        joined = [parts[0] if len(parts) == 1 else torch.cat(parts) for parts in zip(*self.factors)]
        self.pieces.clear()
        self.factors.clear()
        if isinstance(first, Outer):
            return replace(first, left=joined[0], right=joined[1])
        return Dense(joined[0], first.offset)


class StackingReduction(Reduction):
    """Reduces each piece on its own device, and leaves half-precision factors to the tensor cores."""

    def __init__(self, reducer: Reducer, count: int, out: Tensor | None) -> None:
        super().__init__(reducer, count, out)
        self._queues: dict[Hashable, _Queue] = {}
        self._waiting = 0
        self._room = min(
            self.layout.width // 32, _ROOMIEST
        )  # the numbers that may wait, and that may be formed at a time

    def expect(self, elements: int) -> None:
        self._room = min(max(self._room, elements // 4, 1 << 22), _ROOMIEST)

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        if not self.layout[index].size:
            return
        first = leading(pieces[0])
        parts = disjoint([piece.to(self._dtype_for(piece, first), first.device) for piece in pieces])
        for piece in parts:
            self._offer(index, piece)
        self._clear_around(index, parts)

    def flush(self) -> None:
        while self._queues:
            self._reduce(next(iter(self._queues)))

    def _take_stack(self, indices: Sequence[int], piece: Piece) -> Tensor:
        """Like `_take`, for pieces of several parameters that are joined along the samples' axis."""
        return piece_squares(piece, self._tile(piece))

    def _tile(self, piece: Piece) -> int:
        like = leading(piece)
        return costs.tile_size(like) if like.is_cpu else min(costs.tile_size(like), max(self._room, 1 << 16))

    def _offer(self, index: int, piece: Piece) -> None:
        on_cpu = leading(piece).is_cpu
        factors = self._thin_factors(piece) if on_cpu else _stackable_factors(piece)
        elements = sum([factor.numel() for factor in factors])
        if not factors or elements > _LARGE:
            self._note(index, self._take_stack([index], piece))
            return
        kind: Hashable = _THIN
        if not on_cpu:
            kind = self.layout[index].shape, piece.offset, *[(f.shape, f.dtype, f.device) for f in factors]
        queue = self._queues.get(kind) or self._queues.setdefault(kind, _Queue())
        queue.indices.append(index)
        queue.pieces.append(piece)
        queue.factors.append(factors)
        queue.elements += elements + self._workspace()
        self._waiting += elements + self._workspace()
        while self._waiting > (min(self._room, 1 << 20) if on_cpu else self._room):
            self._reduce(max(self._queues, key=lambda kind: self._queues[kind].elements))

    def _thin_factors(self, piece: Piece) -> tuple[Tensor, ...]:
        """A subclass that needs more of a piece than its norm returns none, and so gets the piece at once."""
        return thin_factors(piece)

    def _workspace(self) -> int:
        """The numbers that each piece adds to the work on its stack, beyond its own."""
        return 0

    def _reduce(self, kind: Hashable) -> None:
        queue = self._queues.pop(kind)
        self._waiting -= queue.elements
        if kind is _THIN:
            found = thin_squares(queue.pieces, queue.factors)
        else:
            with torch.no_grad(), torch.autocast(queue.factors[0][0].device.type, enabled=False):
                found = self._take_stack(queue.indices, queue.stacked()).to(self.layout.device).split(self.count)
        for index, squares in zip(queue.indices, found):
            self._note(index, squares)

    def _dtype_for(self, piece: Piece, like: Tensor) -> torch.dtype:
        if like.is_cpu or not isinstance(piece, Outer) or self.layout.dtype == torch.float64:
            return self.layout.dtype
        dtype = piece.right.dtype
        alike = not isinstance(piece.left, Tensor) or piece.left.dtype == dtype
        has_tensor_cores = not like.is_cuda or torch.cuda.get_device_capability(like.device)[0] >= 8
        return dtype if dtype.itemsize == 2 and alike and has_tensor_cores else self.layout.dtype


def _stackable_factors(piece: Piece) -> tuple[Tensor, ...]:
    if isinstance(piece, Outer) and isinstance(piece.left, Tensor) and not piece.plus:
        return piece.left, piece.right
    return (piece.values,) if isinstance(piece, Dense) else ()
