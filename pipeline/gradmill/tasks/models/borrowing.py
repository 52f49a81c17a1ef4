"""Lets a job move, cast and evaluate a module that belongs to its caller, and then gives it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def borrowed(model: nn.Module, changes_weights: bool = False) -> Iterator[None]:
    """The weights are copied only if the job writes to them, so a large model takes no more memory."""
    attributes = [(module, dict(vars(module)), dict(module._parameters)) for module in model.modules()]
    parameters = [(p, p.data, p.grad, p.requires_grad) for p in model.parameters() if not nn.parameter.is_lazy(p)]
    copies: dict[object, Tensor] = {
        buffer: buffer.clone() for buffer in model.buffers() if not nn.parameter.is_lazy(buffer)
    }
    try:
        for parameter, *_ in parameters:
            parameter.grad = None
        for module in model.modules():
            if isinstance(module._buffers, dict):  # TorchScript keeps its own
                vars(module)["_buffers"] = {name: copies.get(b, b) for name, b in module._buffers.items()}
        for module in [model] if changes_weights else filter(_has_own_modes, model.modules()):
            for parameter in module.parameters():
                parameter.data = parameter.data.clone()
        yield
    finally:
        for module, own, named in attributes:
            vars(module).clear()
            vars(module).update(own)
            for name, original in named.items():
                module._parameters[name] = original
        for parameter, data, gradient, requires_grad in parameters:
            try:
                parameter.data = data
            except RuntimeError:  # on some devices a tensor has another class
                torch.utils.swap_tensors(parameter, nn.Parameter(data))
            parameter.grad = gradient
            parameter.requires_grad_(requires_grad)


def _has_own_modes(module: nn.Module) -> bool:
    """Some layers fold an adapter into their weights when they are put in eval mode."""
    return not type(module).train.__module__.startswith(("torch.", "transformers."))
