"""Each sample's squared norm of a piece, in float64, without forming the piece where that is cheaper."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Outer, Piece, formed

# What one trip through memory costs for each number, in multiply-adds of a matrix product.
TRIP = 8
# Outside these, squares lose digits in float32.
_SMALLEST, _LARGEST = 1e-14, 1e18
# For so few numbers, float64 costs less than checking for that.
_FEW = 1 << 16
# A sum of Gram terms this much smaller than the terms themselves has cancelled.
_CANCELLED = 1e-3


def tile_size(like: Tensor) -> int:
    """Formed matrices should stay in a CPU's cache, and keep a GPU busy."""
    return 1 << 19 if like.is_cpu else 1 << 26


def forming_cost(piece: Outer) -> float:
    return piece.size * (piece.right.shape[1] + 2 * TRIP)


def gram_cost(piece: Outer) -> float:
    steps = piece.right.shape[1]
    # A GPU takes its Gram matrices in float64, since checking them for cancellation would make the host wait.
    return steps * (steps + TRIP) * (piece.height + piece.width + 4 * TRIP) * (1 if piece.right.is_cpu else 4)


def piece_squares(piece: Piece) -> Tensor:
    if isinstance(piece, Dense):
        return row_squares(piece.values)
    if isinstance(piece, IndexedRows):
        return _lookup_squares(piece)
    return gram_squares(piece) if gram_cost(piece) < forming_cost(piece) else formed_squares(piece)


def row_squares(values: Tensor) -> Tensor:
    if not values.is_cpu or values.dtype == torch.float64 or values.numel() <= _FEW:
        return torch.linalg.vector_norm(values, dim=1, dtype=torch.float64).square_()
    size = values.shape[1]
    if size <= 8192:
        norms = torch.linalg.vector_norm(values, dim=1).double()
    else:  # one long float32 sum drifts
        whole = size - size % 4096
        parts = torch.linalg.vector_norm(values[:, :whole].unflatten(1, (-1, 4096)), dim=2)
        parts = torch.cat([parts, torch.linalg.vector_norm(values[:, whole:], dim=1, keepdim=True)], 1)
        norms = torch.linalg.vector_norm(parts, dim=1, dtype=torch.float64)
    seen = norms.numpy()
    if not _SMALLEST < seen.min() <= seen.max() < _LARGEST:
        extreme = ~((norms > _SMALLEST) & (norms < _LARGEST))
        norms[extreme] = torch.linalg.vector_norm(values[extreme], dim=1, dtype=torch.float64)
    return norms.square_()


def formed_squares(piece: Outer, on_tile: Callable[[slice, Dense], None] | None = None) -> Tensor:
    total = piece.right.new_zeros(len(piece.right), dtype=torch.float64)
    for samples, tile in piece.tiles(tile_size(piece.right)):
        total[samples] += row_squares(tile.values)
        if on_tile:
            on_tile(samples, tile)
    return total


def gram_squares(piece: Outer, on_block: Callable[[int, Tensor], None] | None = None) -> Tensor:
    """By `|sum_t outer(l_t, r_t)|^2 = sum_ts (l_t . l_s)(r_t . r_s)`. `on_block` sees each block of the left factor."""
    right, tied = piece.right, piece.plus
    if right.shape[1] == 1 and isinstance(piece.left, Tensor) and not tied:
        if on_block:
            on_block(0, piece.left)
        return row_squares(piece.left[:, 0]).mul_(row_squares(right[:, 0]))

    dtype = right.dtype if right.is_cpu else torch.float64
    right = right.to(dtype)
    gram = right.new_zeros(len(right), right.shape[1], right.shape[1])
    crossed = right.new_zeros(len(right), right.shape[1], tied.index.shape[1] if tied else 0)
    for start, left in piece.blocks():
        if on_block:
            on_block(start, left)
        left = left.to(dtype)
        gram.baddbmm_(left, left.mT)
        if tied:
            column = (tied.index - start).clamp(0, left.shape[2] - 1)
            picked = left.gather(2, column[:, None].expand_as(crossed))
            crossed = picked.where((column == tied.index - start)[:, None], crossed)
    terms = gram.mul_(right @ right.mT)
    total, magnitude = terms.sum(2).sum(1, dtype=torch.float64), terms.abs_().sum((1, 2))
    if tied:
        own = _lookup_squares(tied)
        total += own + 2 * crossed.mul_(right @ tied.values.to(dtype).mT).sum((1, 2), dtype=torch.float64)
        magnitude += own
    if right.is_cpu:
        sound = total > _CANCELLED * magnitude
        if dtype != torch.float64:
            sound &= (total > _SMALLEST**2) & (total < _LARGEST**2)
        if not sound.all():
            total[~sound] = formed_squares(_of_samples(piece, ~sound))
    return total.clamp_(min=0)


def _of_samples(piece: Outer, chosen: Tensor) -> Outer:
    tied = piece.plus and IndexedRows(piece.plus.index[chosen], piece.plus.values[chosen], piece.height)
    part = Outer(lambda: ((start, left[chosen]) for start, left in piece.blocks()), piece.right[chosen], piece.height)
    part.plus = tied
    return part.to(torch.float64, piece.right.device)


def _lookup_squares(piece: IndexedRows) -> Tensor:
    steps = piece.index.shape[1]
    if piece.height > steps:  # number each sample's distinct rows, so that only those are formed
        index, order = piece.index.sort(1)
        ranks = (index.diff(dim=1, prepend=index[:, :1]) != 0).cumsum(1)
        piece = IndexedRows(torch.empty_like(ranks).scatter_(1, order, ranks), piece.values, steps)
    return row_squares(formed([piece], piece.offset, piece.size))
