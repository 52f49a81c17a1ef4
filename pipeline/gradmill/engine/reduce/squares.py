"""Each sample's squared norm of a piece, without forming the piece where that is cheaper.

The result is in float64, but the sums that lead to it are not. Nothing here makes the host wait for a device.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import Dense, IndexedRows, Outer, Piece, formed, multiply, summing_dtype
from gradmill.engine.reduce import costs
from gradmill.engine.reduce.scaling import magnitudes, rescaled

# Outside these, squares lose digits in float32.
SMALLEST, LARGEST = 1e-14, 1e18
# A longer float32 sum drifts.
LONGEST_SUM = 8192
# For so few numbers, float64 costs a CPU less than checking for that.
_FEW = 1 << 12
# A sum of Gram terms this much smaller than the terms themselves has cancelled.
_CANCELLED = 1e-3
# This share of its diagonal keeps a rounded Gram matrix positive definite.
_RIDGE = 1e-4


def piece_squares(piece: Piece, tile: int | None = None) -> Tensor:
    """`tile` limits how many numbers are formed at a time."""
    tile = tile or costs.tile_size(piece.right if isinstance(piece, Outer) else piece.values)
    if isinstance(piece, Dense):
        return row_squares(piece.values, tile)
    if isinstance(piece, IndexedRows):
        return _lookup_squares(piece)
    if costs.gram(piece) < costs.forming(piece):
        return gram_squares(piece)
    piece, units = rescaled(piece)
    return in_units(formed_squares(piece, tile), units)


def in_units(squares: Tensor, units: Tensor | None) -> Tensor:
    return squares if units is None else squares.mul_(units.square())


def row_squares(values: Tensor, tile: int | None = None) -> Tensor:
    if values.dtype == torch.float64 or (values.is_cpu and values.numel() <= _FEW):
        return torch.linalg.vector_norm(values, dim=1, dtype=torch.float64).square_()
    if values.is_cpu:
        return _checked_squares(values)
    units = magnitudes(values)
    parts = values.split(max((tile or values.numel()) // len(values), 1), 1)
    first, *others = [_squares_in_range(part / units) for part in parts]
    return in_units(sum(others, first), units.flatten().double())


def _squares_in_range(values: Tensor) -> Tensor:
    return row_squares(values) if values.is_cpu else torch.linalg.vector_norm(values, dim=1).double().square_()


def _checked_squares(values: Tensor) -> Tensor:
    size = values.shape[1]
    if size <= LONGEST_SUM:
        norms = torch.linalg.vector_norm(values, dim=1).double()
    else:
        whole = size - size % 4096
        parts = torch.linalg.vector_norm(values[:, :whole].unflatten(1, (-1, 4096)), dim=2)
        parts = torch.cat([parts, torch.linalg.vector_norm(values[:, whole:], dim=1, keepdim=True)], 1)
        norms = torch.linalg.vector_norm(parts, dim=1, dtype=torch.float64)
    seen = norms.numpy()
    if not SMALLEST < seen.min() <= seen.max() < LARGEST:
        extreme = ~((norms > SMALLEST) & (norms < LARGEST))
        norms[extreme] = torch.linalg.vector_norm(values[extreme], dim=1, dtype=torch.float64)
    return norms.square_()


def formed_squares(
    piece: Outer, tile: int, pitch: int | None = None, on_tile: Callable[[slice, int, Tensor], None] | None = None
) -> Tensor:
    """Of a piece that is `rescaled`. `on_tile` sees what `Outer.spaced_tiles` yields."""
    total = piece.right.new_zeros(len(piece.right), dtype=torch.float64)
    for samples, row, values in piece.spaced_tiles(tile, pitch or piece.width):
        total[samples].add_(_squares_in_range(values))
        if on_tile:
            on_tile(samples, row, values)
    return total


def gram_squares(piece: Outer, on_block: Callable[[int, Tensor], None] | None = None) -> Tensor:
    """By `|sum_t outer(l_t, r_t)|^2 = sum_ts (l_t . l_s)(r_t . r_s)`. `on_block` sees each block of the left factor."""
    left, right = piece.left, piece.right
    if not isinstance(left, Tensor) or piece.plus or (right.is_cpu and right.shape[1] > 1):
        return _checked_gram_squares(piece, on_block)
    if on_block:
        on_block(0, left)
    if right.shape[1] == 1:
        return row_squares(left[:, 0]).mul_(row_squares(right[:, 0]))
    return _unchecked_gram_squares(piece)


def _gram(factor: Tensor) -> Tensor:
    gram = factor.new_empty(len(factor), factor.shape[1], factor.shape[1], dtype=summing_dtype(factor))
    multiply(factor.mT, factor.mT, gram)
    return gram


def _unchecked_gram_squares(piece: Outer) -> Tensor:
    piece, units = rescaled(piece)
    assert isinstance(piece.left, Tensor)
    wide, narrow = sorted((piece.left, piece.right), key=lambda factor: -factor.shape[2])
    # In half precision, the factors' own rounding exceeds what cancellation can lose in float32.
    if narrow.element_size() > 2:
        wide, narrow = _decorrelated(wide, narrow)
    return in_units(_gram(wide).mul_(_gram(narrow)).sum((1, 2)).clamp_(min=0).double(), units)


def _decorrelated(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Other factors of the same product, whose Gram terms hardly cancel: the rows of `right` are nearly orthonormal."""
    gram = _gram(right)
    gram.diagonal(0, 1, 2).mul_(1 + _RIDGE).add_(1e-30)
    identity = torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    root, failures = torch.linalg.cholesky_ex(gram)
    root = root.where((failures == 0)[:, None, None], identity)
    return root.mT @ left, torch.linalg.solve_triangular(root, identity, upper=False) @ right


def _checked_gram_squares(piece: Outer, on_block: Callable[[int, Tensor], None] | None) -> Tensor:
    right, tied = piece.right, piece.plus
    gram = right.new_zeros(len(right), right.shape[1], right.shape[1])
    crossed = right.new_zeros(len(right), right.shape[1], tied.index.shape[1] if tied else 0)
    for start, left in piece.blocks():
        if on_block:
            on_block(start, left)
        gram.baddbmm_(left, left.mT)
        if tied:
            column = (tied.index - start).clamp(0, left.shape[2] - 1)
            picked = left.gather(2, column[:, None].expand_as(crossed))
            crossed = picked.where((column == tied.index - start)[:, None], crossed)
    terms = gram.mul_(right @ right.mT)
    total, magnitude = terms.sum(2).sum(1, dtype=torch.float64), terms.abs_().sum((1, 2))
    if tied:
        own = _lookup_squares(tied)
        total += own + 2 * crossed.mul_(right @ tied.values.mT).sum((1, 2), dtype=torch.float64)
        magnitude += own
    sound = total > _CANCELLED * magnitude
    if right.dtype != torch.float64:
        sound &= (total > SMALLEST**2) & (total < LARGEST**2)
    if not sound.all():
        total[~sound] = formed_squares(_in_float64(piece, ~sound), costs.tile_size(right))
    return total.clamp_(min=0)


def _in_float64(piece: Outer, chosen: Tensor) -> Outer:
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
