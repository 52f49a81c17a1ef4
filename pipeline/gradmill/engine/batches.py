"""Finding, moving and copying the tensors of a batch, in whatever containers hold them."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def is_graph(part: Any) -> bool:
    """A graph of torch_geometric, or a batch of them."""
    return hasattr(type(part), "stores") and hasattr(type(part), "apply")


def fields(part: Any) -> Mapping[Any, Any]:
    """What a container holds, by key, position or attribute. Anything else has no fields."""
    if isinstance(part, tuple | list):
        return dict(enumerate(part))
    if isinstance(part, Mapping):
        return part
    if isinstance(part, str | int | float | Tensor | type):
        return {}
    if is_graph(part):
        return part.to_dict()
    attributes = getattr(part, "__dict__", {})
    if dataclasses.is_dataclass(part):
        return attributes or {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    if isinstance(part, SimpleNamespace) or hasattr(part, "select_rows"):
        return attributes
    holds_tensors = not callable(part) and any(isinstance(value, Tensor) for value in attributes.values())
    return attributes if holds_tensors else {}


def rebuilt(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A container of the same kind, with `change(key, value)` for each field."""
    if isinstance(container, str | int | float):
        return container
    if is_graph(container):
        return copy.copy(container).apply(lambda value: change(None, value))
    changed = {key: change(key, value) for key, value in fields(container).items()}
    if isinstance(container, tuple | list):
        parts = list(changed.values())
        return type(container)(*parts) if hasattr(container, "_fields") else type(container)(parts)
    if isinstance(container, MutableMapping):
        new = copy.copy(container)
        for key, value in changed.items():
            new[key] = value
        return new
    if isinstance(container, Mapping):
        return changed
    if not changed:
        return container
    new = copy.copy(container)
    for key, value in changed.items():
        object.__setattr__(new, key, value)  # a dataclass may be frozen
    return new


def tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    else:
        for part in fields(batch).values():
            yield from tensors(part)


def converted(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The batch on a device, fit for autograd, with its floats in `dtype` if one is given."""
    if dtype is None and all(t.device == device and not t.is_inference() for t in tensors(batch)):
        return batch

    def convert(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            order = [None if index is None else index.to(device) for index in part[2:]]
            return PackedSequence(convert(part.data), part.batch_sizes, *order)
        if not isinstance(part, Tensor):
            return rebuilt(part, lambda _, value: convert(value))
        floats = dtype if part.is_floating_point() else None
        return part.to(device, floats, non_blocking=part.is_cpu, copy=part.is_inference())

    return convert(batch)


def copied(batch: Any) -> Any:
    """For one forward pass, which may change its batch: rows are run again after a failure, and in the audit."""
    if isinstance(batch, Tensor):
        return (batch.detach().requires_grad_() if batch.requires_grad else batch).clone()
    if isinstance(batch, PackedSequence):
        return PackedSequence(copied(batch.data), *batch[1:])
    return rebuilt(batch, lambda _, value: copied(value))
