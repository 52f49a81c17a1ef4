"""Operations that broadcast a shared tensor over the samples."""

from torch import Tensor

from gradmill.engine.backward.pieces import summing_dtype, widened
from gradmill.engine.backward.site import Site, Unsupported
from gradmill.engine.graph.owners import Regular, Shape
from gradmill.engine.rules.registry import register_rule

_ROWS = Regular(0)


def unbroadcast(site: Site, gradient: Tensor, shape: Shape) -> Tensor:
    """Sums a tensor shaped like the cotangent down to `shape`, for each sample apart."""
    if site.owners == _ROWS and gradient.shape == (site.count, *shape):
        return gradient
    added = gradient.ndim - len(shape)
    axes = [axis for axis in range(gradient.ndim) if axis < added or shape[axis - added] == 1]
    return total(site.by_sample(gradient, axes))


def total(rows: Tensor) -> Tensor:
    return rows[:, 0] if rows.shape[1] == 1 else rows.sum(1, dtype=summing_dtype(rows))


def scaled(values: Tensor, factor: float) -> Tensor:
    return values if factor == 1 else values * factor


@register_rule("ExpandBackward0", "AddBackward1")
def expand(site: Site, argument: int) -> Tensor:
    return widened(unbroadcast(site, site.given, site.shape(argument)))


@register_rule("AddBackward0")
def add(site: Site, argument: int) -> Tensor:
    return scaled(expand(site, argument), site.saved("alpha") if argument else 1)


@register_rule("SubBackward0")
def subtract(site: Site, argument: int) -> Tensor:
    return scaled(expand(site, argument), -site.saved("alpha") if argument else 1)


@register_rule("MulBackward0")
def multiply(site: Site, argument: int) -> Tensor:
    return unbroadcast(site, site.cotangent * site.saved("self" if argument else "other"), site.shape(argument))


@register_rule("DivBackward0")
def divide(site: Site, argument: int) -> Tensor:
    gradient = site.cotangent / site.saved("other")
    if argument:
        gradient *= -(site.saved("self") / site.saved("other"))
    return unbroadcast(site, gradient, site.shape(argument))


@register_rule("AddcmulBackward0")
def add_product(site: Site, argument: int) -> Tensor:
    if argument == 0:
        return expand(site, 0)
    other = scaled(site.saved(f"tensor{3 - argument}"), site.saved("value"))
    return unbroadcast(site, site.cotangent * other, site.shape(argument))


@register_rule("WhereBackward0")
def where(site: Site, argument: int) -> Tensor:
    chosen = site.saved("condition")
    return unbroadcast(site, site.cotangent.where(~chosen if argument else chosen, 0), site.shape(argument))


@register_rule("MaskedFillBackward0")
def masked_fill(site: Site, argument: int) -> Tensor:
    return unbroadcast(site, site.cotangent.masked_fill(site.saved("mask"), 0), site.shape(argument))


@register_rule("PreluKernelBackward0")
def prelu(site: Site, argument: int) -> Tensor:
    if argument != 1:
        raise Unsupported
    return unbroadcast(site, site.cotangent * site.saved("self").clamp(max=0), site.shape(argument))


@register_rule("RepeatBackward0")
def repeat(site: Site, argument: int) -> Tensor:
    cotangent, owners = site.cotangent, site.vertex.owners[0]
    shape = (1,) * (cotangent.ndim - len(site.shape(0))) + site.shape(0)
    if all(size in (1, whole) for size, whole in zip(shape, cotangent.shape)):
        return expand(site, argument)
    if shape[1:] != cotangent.shape[1:]:
        raise Unsupported
    if site.count > 1 and not (isinstance(owners, Regular) and owners.run % shape[0] == 0):
        raise Unsupported  # one copy would span several samples
    return total(site.by_sample(cotangent).unflatten(1, (-1, shape[0])))
