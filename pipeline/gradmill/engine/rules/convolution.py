"""Convolutions of any dimension, as products with the input's patches."""

from functools import lru_cache
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from gradmill.engine.backward.pieces import Outer, Piece
from gradmill.engine.backward.site import Site, Unsupported
from gradmill.engine.graph.owners import Shape
from gradmill.engine.reduce.costs import tile_size
from gradmill.engine.rules.elementwise import total
from gradmill.engine.rules.registry import register_rule


@register_rule("ConvolutionBackward0")
def convolution(site: Site, argument: int) -> Tensor | Piece:
    if argument == 0:
        raise Unsupported
    if argument == 2:
        return total(site.by_sample(site.cotangent.flatten(2).sum(2)))
    # A transposed convolution is the same sum with the roles of input and output exchanged.
    points, windowed = site.cotangent, site.saved("input").to(site.cotangent.dtype)
    if site.saved("transposed"):
        points, windowed = windowed, points
    kernel, positions, groups = site.shape(1)[2:], points.shape[2:], site.saved("groups")
    points = points.flatten(2)
    if groups > 1 or points.shape[1] <= 2 * points.shape[2]:  # the product is hardly larger than its factors
        return total(site.by_sample(_for_each_image(site, points, windowed, positions, groups)))
    patches = _patches(site, windowed, kernel, positions)
    left, right = (site.by_sample(x).transpose(2, 3).flatten(1, 2) for x in (points, patches))
    return Outer.of(left, right)


def _for_each_image(site: Site, points: Tensor, images: Tensor, positions: torch.Size, groups: int) -> Tensor:
    """[N, *the weight's shape]. A few images at a time, so that their patches stay in the cache."""
    shape = site.shape(1)
    gradients = points.new_empty(len(points), *shape)
    step = max(tile_size(points) // (groups * prod(shape[1:]) * prod(positions)), 1)
    for left, part, out in zip(points.split(step), images.split(step), gradients.split(step)):
        right = _patches(site, part, shape[2:], positions)
        left, right = (x.reshape(len(x) * groups, -1, x.shape[2]) for x in (left, right))
        torch.bmm(left, right.mT, out=out.view(*left.shape[:2], -1))
    return gradients


def _patches(site: Site, images: Tensor, kernel: Shape, positions: torch.Size) -> Tensor:
    """[N, channels * kernel, positions], in the order of the weight's elements."""
    stride, padding, dilation = (
        values * len(kernel) if len(values) == 1 else values
        for values in map(site.saved, ("stride", "padding", "dilation"))
    )
    if any(padding):
        images = F.pad(images, [side for size in reversed(padding) for side in (size, size)])
    geometry = tuple(kernel), tuple(positions), tuple(stride), tuple(dilation)
    if images.is_cpu and prod(kernel) > 1 and (stride[-1] > 1 or positions[-1] < 16):
        # A strided copy is slow when its runs are short.
        windows = images.flatten(0, 1).flatten(1).index_select(1, _window_index(images.shape[2:], *geometry))
    else:
        windows = _windows(images, *geometry)
    return windows.reshape(len(images), -1, prod(positions))


def _windows(images: Tensor, kernel: Shape, positions: Shape, stride: Shape, dilation: Shape) -> Tensor:
    steps = images.stride()
    return images.as_strided(
        (*images.shape[:2], *kernel, *positions),
        (*steps[:2], *(s * d for s, d in zip(steps[2:], dilation)), *(s * t for s, t in zip(steps[2:], stride))),
    )


@lru_cache(maxsize=64)
def _window_index(size: torch.Size, *geometry: Shape) -> Tensor:
    return _windows(torch.arange(prod(size), device="cpu").view(1, 1, *size), *geometry).flatten()
