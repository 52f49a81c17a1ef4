"""Puts a model in the state in which its samples can be separated, and puts it back."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from gradmill.engine.backends import eager, pooling_channels_last, true_float32, unfused
from gradmill.engine.graph.graph import Graph
from gradmill.engine.layout import Layout
from gradmill.errors import Refusal

_IN_USE = threading.RLock()  # some of the flags belong to the whole process


@contextmanager
def prepared(model: nn.Module, selected: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """Eval mode, with only the selected parameters requiring grad, so that earlier layers keep no activations.

    Gives a function that undoes what a forward pass does to the weights.
    """
    rescaled: list[tuple[Tensor, Tensor]] = []

    def rewind() -> None:
        for weight, original in rescaled:
            weight.data.copy_(original)

    with _IN_USE, ExitStack() as stack:
        chosen = set(selected)
        modules = list(model.modules())
        # Flags are set directly: some layers change their weights in `train()`.
        training = [module for module in modules if module.training]
        parameters = {p for module in modules for p in module._parameters.values() if p is not None}
        flipped = [p for p in parameters if p.requires_grad != (p in chosen)]
        stack.callback(rewind)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(_set, training, flipped, True)
        _set(training, flipped, False)
        # The fused transformer layer has no backward, and only looks at the first layer to decide.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(eager())
        stack.enter_context(true_float32(cpu_only=all(p.is_cpu for p in parameters)))
        for module in modules:
            if isinstance(module, nn.RNNBase):
                stack.enter_context(unfused(module))
            elif type(module) is nn.MaxPool2d and selected[0].is_cpu:
                if not (module.return_indices or module._forward_hooks):
                    stack.enter_context(pooling_channels_last(module))
            elif (observing := module._buffers.get("observer_enabled")) is not None:  # ignores eval mode
                stack.callback(observing.data.copy_, observing.clone())
                observing.data.zero_()
            elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
                rescaled.append((module.weight, module.weight.detach().clone()))  # a lookup rescales its rows
        yield rewind


def _set(modules: Sequence[nn.Module], flipped: Sequence[Tensor], training: bool) -> None:
    for module in modules:
        module.training = training
    for parameter in flipped:
        parameter.requires_grad_(not parameter.requires_grad)
    torch.clear_autocast_cache()  # its casts remember whether a weight required grad


@contextmanager
def checkpoints_inlined() -> Iterator[None]:
    """Runs re-entrant checkpoints as plain calls, since they hide their parameters from the graph."""
    if "apply" in vars(CheckpointFunction):
        yield
        return
    CheckpointFunction.apply = staticmethod(lambda block, _, *args: block(*args))  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply


@contextmanager
def hooks_noted() -> Iterator[list[object]]:
    """Gathers the gradient hooks that are put on tensors meanwhile, which a graph does not show."""
    hooks: list[object] = []
    register = Tensor.register_hook

    def noting(tensor: Tensor, hook: Callable) -> object:
        hooks.append(hook)
        return register(tensor, hook)

    with _changed(Tensor, "register_hook", noting):
        yield hooks


@contextmanager
def gradients_set_aside(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Lets a plain `backward()` fill `.grad` from nothing, with no optimizer hook acting on it."""
    kept = [(p, p.grad, dict(p._post_accumulate_grad_hooks or {})) for p in parameters]
    for parameter, _, hooks in kept:
        parameter.grad = None
        if hooks:
            parameter._post_accumulate_grad_hooks.clear()
    try:
        yield
    finally:
        for parameter, gradient, hooks in kept:
            parameter.grad = gradient
            if hooks:
                parameter._post_accumulate_grad_hooks.update(hooks)


@contextmanager
def nothing_hidden(layout: Layout, graph: Graph) -> Iterator[None]:
    """A Python function can run a backward pass of its own, which fills `.grad` behind the graph's back."""
    watched = any(vertex.is_python for vertex in graph.vertices)
    leaves = {entry.name: p for entry, p in zip(layout, layout.parameters) if p.is_leaf} if watched else {}
    with gradients_set_aside(list(leaves.values())):
        yield
        if hidden := [name for name, parameter in leaves.items() if parameter.grad is not None]:
            raise Refusal(
                f"An autograd.Function runs its own backward pass, which hides {', '.join(hidden)} from the graph. "
                "Pass the parameters to it as arguments, or use torch.utils.checkpoint with use_reentrant=False."
            )


@contextmanager
def in_float64(model: nn.Module) -> Iterator[None]:
    """Swaps float64 copies in, so that whatever refers to the model's tensors follows."""
    kept = [(t, t.data) for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    with gradients_set_aside([t for t, _ in kept if t.is_leaf]):
        try:
            for tensor, data in kept:
                tensor.data = data.double()
            yield
        finally:
            for tensor, data in kept:
                tensor.data = data


def is_about_types(error: Exception) -> bool:
    """Whether an error under `in_float64` means only that the model cannot run in it."""
    return any(word in str(error).lower() for word in ("type", "double", "float"))


@contextmanager
def _changed(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
