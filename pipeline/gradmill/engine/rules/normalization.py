"""Layer, RMS, group and batch norm. Each takes its input, its weight and its bias, in that order."""

import torch
from torch import Tensor

from gradmill.engine.backward.pieces import widened
from gradmill.engine.backward.site import Site, Unsupported
from gradmill.engine.graph.flow import BATCH_NORMS
from gradmill.engine.rules.elementwise import total
from gradmill.engine.rules.registry import register_rule


def _cotangent(site: Site, argument: int) -> Tensor:
    if argument == 0:
        raise Unsupported
    return site.cotangent


@register_rule("NativeLayerNormBackward0")
def layer_norm(site: Site, argument: int) -> Tensor:
    if argument == 0:
        raise Unsupported
    gradient = site.given
    if argument == 1:
        gradient = (site.saved("input") - widened(site.saved("result1"))).mul_(site.saved("result2")).mul_(gradient)
    return widened(total(site.by_sample(gradient, range(gradient.ndim - len(site.shape(argument))))))


@register_rule("FusedRmsNormBackward0")
def rms_norm(site: Site, argument: int) -> Tensor:
    gradient = _cotangent(site, argument) * site.saved("input")
    lead = gradient.ndim - len(site.shape(argument))
    scale = site.saved("result1").reshape(*gradient.shape[:lead], *[1] * (gradient.ndim - lead))
    return total(site.by_sample(gradient.mul_(scale), range(lead)))


@register_rule("NativeGroupNormBackward0")
def group_norm(site: Site, argument: int) -> Tensor:
    mean, scale = site.saved("result1"), site.saved("result2")  # [N, groups]
    size = site.shape(argument)[0] // mean.shape[1]
    return _by_channel(site, argument, mean.repeat_interleave(size, 1), scale.repeat_interleave(size, 1))


@register_rule(*BATCH_NORMS)
def batch_norm(site: Site, argument: int) -> Tensor:
    if site.saved("training"):
        return _by_channel(site, argument, site.saved("result1"), site.saved("result2"))
    epsilon = site.saved("eps" if site.vertex.name.startswith("Native") else "epsilon")
    variance = site.saved("running_var").to(site.cotangent.dtype)
    return _by_channel(site, argument, site.saved("running_mean"), (variance + epsilon).rsqrt())


def _by_channel(site: Site, argument: int, mean: Tensor, scale: Tensor) -> Tensor:
    gradient = _cotangent(site, argument)
    images, channels = gradient.shape[:2]
    gradient = gradient.reshape(images, channels, -1)
    if argument == 2:
        return total(site.by_sample(gradient.sum(2)))
    centred = site.saved("input").to(gradient.dtype).reshape(gradient.shape) - mean[..., None]
    return total(site.by_sample(torch.sum(centred.mul_(gradient), 2).mul_(scale)))
