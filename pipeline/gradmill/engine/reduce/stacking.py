"""On a device, pieces of one shape wait for each other, and are reduced together across layers.

Reducing a piece takes some twenty launches whatever its size, and the host can issue only so many.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, Outer, Piece, disjoint, leading
from gradmill.engine.reduce import costs
from gradmill.engine.reduce.reducer import Reducer, Reduction
from gradmill.engine.reduce.squares import piece_squares

# A piece of so many numbers keeps a GPU busy alone, and is not worth copying into a stack.
_LARGE = 1 << 24


@dataclass
class _Queue:
    indices: list[int] = field(default_factory=list)  # of the pieces' parameters
    pieces: list[Piece] = field(default_factory=list)
    elements: int = 0


class StackingReduction(Reduction):
    """Reduces each piece on its own device, and leaves half-precision factors to the tensor cores."""

    def __init__(self, reducer: Reducer, count: int, out: Tensor | None) -> None:
        super().__init__(reducer, count, out)
        self._queues: dict[Hashable, _Queue] = {}
        self._room = self.layout.width // 32  # the numbers that may wait, and that may be formed at a time

    def expect(self, elements: int) -> None:
        self._room = max(self._room, elements // 4, 1 << 22)

    def add(self, index: int, pieces: Sequence[Piece]) -> None:
        if not self.layout[index].size:
            return
        device = leading(pieces[0]).device
        parts = disjoint([piece.to(self._dtype_for(piece, device), device) for piece in pieces])
        for piece in parts:
            self._offer(index, piece)
        self._clear_around(index, parts)

    def flush(self) -> None:
        while self._queues:
            self._reduce(self._queues.popitem()[1])

    def _take_stack(self, indices: Sequence[int], piece: Piece) -> Tensor:
        """Like `_take`, for pieces of several parameters that are joined along the samples' axis."""
        return piece_squares(piece, self._tile(piece))

    def _tile(self, piece: Piece) -> int:
        like = leading(piece)
        return costs.tile_size(like) if like.is_cpu else min(costs.tile_size(like), max(self._room, 1 << 16))

    def _offer(self, index: int, piece: Piece) -> None:
        factors = () if leading(piece).is_cpu else _stackable_factors(piece)
        elements = sum([factor.numel() for factor in factors])
        if not factors or elements > _LARGE:
            self._note(index, self._take_stack([index], piece).to(self.layout.device))
            return
        kind = self.layout[index].shape, piece.offset, *[(f.shape, f.dtype, f.device) for f in factors]
        queue = self._queues.setdefault(kind, _Queue())
        queue.indices.append(index)
        queue.pieces.append(piece)
        queue.elements += elements + self._workspace()
        while sum([queue.elements for queue in self._queues.values()]) > min(self._room, 16 * _LARGE):
            self._reduce(self._queues.pop(max(self._queues, key=lambda kind: self._queues[kind].elements)))

    def _workspace(self) -> int:
        """The numbers that each piece adds to the work on its stack, beyond its own."""
        return 0

    def _reduce(self, queue: _Queue) -> None:
        with torch.no_grad(), torch.autocast(leading(queue.pieces[0]).device.type, enabled=False):
            stack = _stacked(queue.pieces)
            queue.pieces.clear()
            found = self._take_stack(queue.indices, stack).to(self.layout.device)
        for index, squares in zip(queue.indices, found.split(self.count)):
            self._note(index, squares)

    def _dtype_for(self, piece: Piece, device: torch.device) -> torch.dtype:
        if device.type == "cpu" or not isinstance(piece, Outer) or self.layout.dtype == torch.float64:
            return self.layout.dtype
        dtype = piece.right.dtype
        alike = not isinstance(piece.left, Tensor) or piece.left.dtype == dtype
        has_tensor_cores = device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8
        return dtype if dtype.itemsize == 2 and alike and has_tensor_cores else self.layout.dtype


def _stackable_factors(piece: Piece) -> tuple[Tensor, ...]:
    if isinstance(piece, Outer) and isinstance(piece.left, Tensor) and not piece.plus:
        return piece.left, piece.right
    return (piece.values,) if isinstance(piece, Dense) else ()


def _stacked(pieces: Sequence[Piece]) -> Piece:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    joined = [torch.cat(factors) for factors in zip(*map(_stackable_factors, pieces))]
    return (
        replace(first, left=joined[0], right=joined[1]) if isinstance(first, Outer) else Dense(joined[0], first.offset)
    )
