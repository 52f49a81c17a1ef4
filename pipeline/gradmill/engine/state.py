"""What a forward pass can change in a model, noted so that it can be put back."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradmill.engine.backends import eager as eager

_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module()))
_DICTS = (dict, OrderedDict, defaultdict)
_SCALARS = frozenset([int, float, bool, str, type(None)])
_LONGEST_CONTAINER = 1024  # a longer one is a table of constants, such as a vocabulary
_SMALL_TENSOR = 1 << 16


class Held(NamedTuple):
    """A tensor that is no parameter, and the attribute or buffer that holds it."""

    module: nn.Module
    name: str
    tensor: Tensor


class _Copy(NamedTuple):
    tensor: Tensor
    data: Tensor  # its storage, in case `.data` is assigned
    values: Tensor


class Snapshot:
    """The attributes and buffers of some modules, and the values of those tensors that a forward pass may write to.

    Values are kept for `written`, and for the small tensors of all but torch's own layers. `thorough` keeps more.
    """

    def __init__(self, modules: Sequence[nn.Module], written: Collection[Tensor] = (), thorough: bool = False) -> None:
        self.held: list[Held] = []
        self._tables: list[tuple[Any, dict[Any, Any]]] = []
        self._script_buffers: list[tuple[Any, dict[str, Any]]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        for module in modules:
            self._note(module)
        largest = 64 * _SMALL_TENSOR if thorough else _SMALL_TENSOR
        likely = [
            tensor
            for module, _, tensor in self.held
            if tensor.numel() <= largest and tensor.is_leaf and (thorough or not is_torchs_own(module))
        ]
        self._copies = {t: _Copy(t, t.data, t.data.clone()) for t in {*written, *likely} if _is_writable(t)}
        parameters = [p for module in modules for p in module._parameters.values() if p is not None]
        watched = [*parameters, *[held.tensor for held in self.held if held.tensor.is_leaf]]
        self._watched = [tensor for tensor in watched if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._watched]
        self._restored_versions = {tensor: tensor._version for tensor in self._copies}

    @property
    def copied(self) -> Collection[Tensor]:
        return self._copies.keys()

    def restore(self) -> None:
        for table, saved in self._tables:
            table.update(saved)
            if len(table) > len(saved):
                for key in table.keys() - saved.keys():
                    del table[key]
        for table, saved in self._script_buffers:
            for name, buffer in saved.items():
                table[name] = buffer
        for items, saved_items in self._lists:
            if _tensors_in(items[:1] + items[-1:]):  # a list of numbers is a log, and is left to grow
                items[:] = saved_items
        for tensor, data, values in self._copies.values():
            if not _same_storage(tensor, data):
                tensor.data = data
            # Comparing would make the host wait for an accelerator, and a CPU's memory may be read-only.
            if not (data.is_cpu and torch.equal(data, values)):
                data.copy_(values)
                torch.clear_autocast_cache()
            self._restored_versions[tensor] = tensor._version

    def lost(self) -> list[Tensor]:
        """The tensors that were written to although their values were not kept."""
        pairs = zip(self._watched, self._versions)
        return [tensor for tensor, version in pairs if tensor._version != version and tensor not in self._copies]

    def overwritten(self) -> list[Tensor]:
        """The kept tensors whose values differ now. This waits for their devices."""
        return [tensor for tensor, copy in self._copies.items() if _differ(tensor, copy.values)]

    def moved_statistic(self, by_value: bool = False) -> str | None:
        """The name of a floating-point buffer that has new values. Only `by_value` sees writes through `.data`."""
        for module, name, tensor in self.held:
            copy = self._copies.get(tensor)
            if copy is None or not tensor.is_floating_point() or name not in module._buffers:
                continue
            now = module._buffers[name]
            touched = by_value or now is not tensor or tensor._version != self._restored_versions[tensor]
            if touched and now is not None and now.shape == copy.values.shape and _differ(now, copy.values):
                return f"{type(module).__name__}.{name}"
        return None

    def _note(self, module: nn.Module) -> None:
        attributes, buffers = vars(module), module._buffers
        self._tables.append((attributes, attributes.copy()))
        saved = dict(buffers.items())
        (self._tables if isinstance(buffers, dict) else self._script_buffers).append((buffers, saved))
        if saved:
            self.held += [Held(module, name, buffer) for name, buffer in saved.items() if buffer is not None]
        for name in attributes.keys() - _STANDARD_ATTRIBUTES:
            value = attributes[name]
            if (kind := type(value)) in _SCALARS:
                continue
            if kind in _DICTS and len(value) <= _LONGEST_CONTAINER:
                self._tables.append((value, dict(value)))
            elif kind is list and len(value) <= _LONGEST_CONTAINER:
                self._lists.append((value, value.copy()))
            self.held += [Held(module, name, tensor) for tensor in _tensors_in(value)]


def is_torchs_own(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")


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
def widened(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Swaps copies in a wider type in, so that whatever refers to the model's tensors follows."""
    floats = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    kept = [(tensor, tensor.data) for tensor in floats if tensor.element_size() < dtype.itemsize]
    with gradients_set_aside([tensor for tensor, _ in kept if tensor.is_leaf]):
        try:
            for tensor, data in kept:
                tensor.data = data.to(dtype)
            yield
        finally:
            for tensor, data in kept:
                tensor.data = data


def _tensors_in(value: Any, depth: int = 2) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [] if isinstance(value, nn.Parameter) else [value]
    if not depth or type(value) not in (*_DICTS, list, tuple) or len(value) > _LONGEST_CONTAINER:
        return []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items if type(item) not in _SCALARS for tensor in _tensors_in(item, depth - 1)]


def _is_writable(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_inference():
        return False
    return all(stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride()))


def _same_storage(tensor: Tensor, data: Tensor) -> bool:
    return (tensor.data_ptr(), tensor.shape, tensor.dtype) == (data.data_ptr(), data.shape, data.dtype)


def _differ(tensor: Tensor, values: Tensor) -> bool:
    if (tensor.shape, tensor.device) != (values.shape, values.device):
        return True
    return bool(((tensor != values) & ((tensor == tensor) | (values == values))).any())  # a NaN equals a NaN here
