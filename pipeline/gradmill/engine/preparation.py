"""Puts a model in the state in which its samples can be separated, and puts it back."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradmill.engine import backends
from gradmill.engine.state import Snapshot
from gradmill.engine.wrappers import REPLICATING, bypassed

_NEED_NOTHING = frozenset([nn.Linear, nn.Conv2d, nn.LayerNorm, nn.Dropout, nn.ReLU, nn.GELU, nn.Sequential])
_RECURRENT = ("LSTM", "GRU", "RNN")
# These override `train` without changing what a model computes.
_PLAIN_MODES = ("torch.", "transformers.modeling_utils")


class Cache(NamedTuple):
    """An attribute in which a module keeps something that it derives from its weights, and fills again when empty."""

    module: nn.Module
    name: str
    by_deleting: bool

    def empty(self) -> None:
        table: Any = self.module._buffers if self.name in self.module._buffers else vars(self.module)
        if self.by_deleting:
            table.pop(self.name, None)
        elif self.name in table:
            table[self.name] = type(table[self.name])() if type(table[self.name]) in (dict, list) else None


@dataclass(frozen=True)
class Habits:
    """What a model does beyond computing its output, and so what it needs of the engine."""

    has_own_modes: bool = False  # its own `train(mode)` is called, rather than the flags set
    rebuilds_in_eval: bool = False  # it derives weights on entering eval mode, so it does that before every pass
    reads_requires_grad: bool = False  # its loss depends on which parameters are trainable
    written: frozenset[Tensor] = frozenset()  # the parameters and buffers that it changes in place
    caches: tuple[Cache, ...] = ()


class Prepared(NamedTuple):
    modules: list[nn.Module]
    devices: list[torch.device]
    snapshot: Snapshot  # what every forward pass starts from
    flipped: list[Tensor]  # the parameters whose `requires_grad` is not the user's
    condition: object  # differs between two calls if the model's habits may differ


@contextmanager
def prepared(model: nn.Module, selected: Sequence[Tensor], habits: Habits) -> Iterator[Prepared]:
    """Eval mode, with only the selected parameters requiring grad, so that earlier layers keep no activations."""
    modules = list(model.modules())
    # By id, since hashing a tensor is slow, and this runs for every batch.
    by_id = {id(p): p for module in modules for p in module._parameters.values() if p is not None}
    parameters = list(by_id.values())
    trainable = [parameter.requires_grad for parameter in parameters]
    modes = [module.training for module in modules]
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(_set_requires_grad, parameters, trainable)
        stack.callback(_set_modes, modules, modes)
        as_given = None
        if habits.has_own_modes or habits.caches:
            as_given = Snapshot(modules, habits.written)
            stack.callback(as_given.restore)
        if habits.has_own_modes and any(modes):
            stack.enter_context(own_eval_mode(modules))
        for cache in habits.caches:
            cache.empty()
        _set_modes(modules, [False] * len(modules))
        chosen = set(map(id, selected))
        wanted = [id(p) in chosen or (habits.reads_requires_grad and p.requires_grad) for p in parameters]
        flipped = _set_requires_grad(parameters, wanted)
        devices = list({parameter.device: None for parameter in parameters})
        rescaled = _adapt(modules, all(device.type == "cpu" for device in devices), stack)
        snapshot = Snapshot(modules, [*habits.written, *rescaled])
        stack.callback(snapshot.restore)
        held = {(id(module), name) for module, name, _ in (as_given or snapshot).held}
        yield Prepared(modules, devices, snapshot, flipped, condition=(modes, held, list(by_id), trainable))


def overrides_modes(modules: Sequence[nn.Module]) -> bool:
    """Whether a module has a `train(mode)` or an `eval` of its own. A `train(loader)` is something else."""
    methods = [method for module in modules for method in (module.train, module.eval)]
    own = [method for method in methods if not str(getattr(method, "__module__", "")).startswith(_PLAIN_MODES)]
    return bool(own) and all(map(_takes_a_mode, own))


@contextmanager
def own_eval_mode(modules: Sequence[nn.Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        modules[0].eval()
        yield
    finally:
        for module, training in zip(modules, modes):  # parents come first, and set their children
            if module.training != training:
                module.train(training)


def _takes_a_mode(method: Any) -> bool:
    first = next(iter(inspect.signature(method).parameters.values()), None)
    if first is None:
        return getattr(method, "__name__", "") != "train"
    return first.name in ("mode", "training") or isinstance(first.default, bool) or first.kind == first.VAR_POSITIONAL


def _set_modes(modules: Sequence[nn.Module], modes: Sequence[bool]) -> None:
    for module, training in zip(modules, modes):
        if module.training != training:
            module.training = training


def _set_requires_grad(parameters: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    flipped = [parameter for parameter, requires in zip(parameters, wanted) if parameter.requires_grad != requires]
    for parameter in flipped:
        parameter.requires_grad_(not parameter.requires_grad)
    torch.clear_autocast_cache()  # its casts remember whether a weight required grad
    return flipped


def _adapt(modules: Sequence[nn.Module], on_cpu: bool, stack: ExitStack) -> list[Tensor]:
    """Chooses kernels, and quiets the layers that ignore eval mode. Returns the weights that a lookup rescales."""
    # The fused transformer layer has no backward, and only looks at the first layer to decide.
    attention = torch.backends.mha
    stack.enter_context(backends.flag_set(attention.get_fastpath_enabled, attention.set_fastpath_enabled, False))
    stack.enter_context(backends.eager())
    stack.enter_context(backends.true_float32(cpu_only=on_cpu))
    rescaled = []
    for module in modules:
        if type(module) in _NEED_NOTHING:
            continue
        if isinstance(module, torch.jit.ScriptModule):
            stack.enter_context(torch.jit.optimized_execution(False))  # or it fuses operations into opaque nodes
            if module.original_name in _RECURRENT:
                stack.enter_context(backends.unfused_recurrence())
        elif isinstance(module, nn.RNNBase):
            stack.enter_context(backends.unfused(module))
        elif isinstance(module, REPLICATING):
            stack.enter_context(bypassed(module))
        elif type(module) is nn.MaxPool2d and on_cpu and not (module.return_indices or module._forward_hooks):
            stack.enter_context(backends.pooling_channels_last(module))
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            rescaled.append(module.weight)
        if "observer_enabled" in module._buffers and (observing := module._buffers["observer_enabled"]) is not None:
            stack.callback(observing.data.copy_, observing.clone())
            observing.data.zero_()
    return rescaled
