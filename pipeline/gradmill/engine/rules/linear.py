"""Matrix products."""

from torch import Tensor

from gradmill.engine.backward.pieces import Outer, Piece
from gradmill.engine.backward.site import Site, Unsupported, group
from gradmill.engine.rules.elementwise import expand, scaled
from gradmill.engine.rules.registry import register_rule


def _factors(site: Site, cotangent: Tensor, other: Tensor, right_is_shared: bool) -> tuple[Tensor, Tensor]:
    """The two factors of the shared operand's gradient, with the axis that the product sums over sorted by sample."""
    if right_is_shared:
        axes = (cotangent.ndim - 2,)
        return site.by_sample(other, axes), site.by_sample(cotangent, axes)
    axes = (cotangent.ndim - 1,)
    return site.by_sample(cotangent, axes), site.by_sample(other, axes)


@register_rule("MmBackward0")
def mm(site: Site, argument: int) -> Piece:
    return Outer.of(*_factors(site, site.given, site.saved("self" if argument else "mat2"), argument == 1))


@register_rule("AddmmBackward0")
def addmm(site: Site, argument: int) -> Tensor | Piece:
    if argument == 0:
        return scaled(expand(site, 0), site.saved("beta"))
    cotangent = site.given if site.saved("alpha") == 1 else site.cotangent * site.saved("alpha")
    return Outer.of(*_factors(site, cotangent, site.saved("mat1" if argument == 2 else "mat2"), argument == 2))


@register_rule("BmmBackward0")
def bmm(site: Site, argument: int) -> Tensor | Piece:
    left, right = _factors(site, site.cotangent, site.saved("self" if argument else "mat2"), argument == 1)
    if left.shape[2] == 1:  # as `einsum` writes a plain product
        return Outer.of(left[:, :, 0], right[:, :, 0])
    dtype = site.cotangent.dtype
    return left.permute(0, 2, 3, 1).to(dtype) @ right.transpose(1, 2).to(dtype)


@register_rule("MvBackward0")
def mv(site: Site, argument: int) -> Piece:
    if argument != 1:
        raise Unsupported
    return Outer.of(site.by_sample(site.saved("self")), site.by_sample(site.cotangent[:, None]))


@register_rule("GroupedMmBackward0")
def routed_experts(site: Site, argument: int) -> list[Piece]:
    if argument != 1 or len(site.shape(1)) != 3 or site.given.ndim != 2:
        raise Unsupported
    _, height, width = site.shape(1)
    operands, owners, ends = (site.saved("self"), site.given), site.row_owners(), site.saved("offs").tolist()
    pieces: list[Piece] = []
    for expert, (start, end) in enumerate(zip([0, *ends], ends)):
        if end > start:
            left, right = (group(rows[start:end], owners[start:end], site.count) for rows in operands)
            pieces.append(Outer.of(left, right, expert * height * width))
    return pieces
