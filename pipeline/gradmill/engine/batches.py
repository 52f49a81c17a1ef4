"""Taking rows of a batch: a tensor, or tensors with their rows first in dicts, tuples, lists and dataclasses.

A batch that has `select_rows(rows)` and `row_count` is split by those, so that it can drop padding it no longer needs.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from gradmill.errors import Refusal


def tensors(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | tuple | list):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors(part)
    elif hasattr(batch, "__dict__") and (dataclasses.is_dataclass(batch) or hasattr(batch, "select_rows")):
        yield from tensors(vars(batch))


def row_count(batch: Any) -> int:
    if hasattr(batch, "select_rows"):
        return int(batch.row_count)
    if isinstance(batch, torch.utils.data.DataLoader):
        raise Refusal("That is a DataLoader, not a batch. Use `engine.stream(loader)`.")
    sizes = set(_sizes(batch))
    if len(sizes) != 1:
        found = f"has tensors of {sorted(sizes)} rows" if sizes else "holds no tensor"
        raise Refusal(
            f"The batch {found}, so its samples cannot be told apart. Give every tensor one row for each sample, or "
            "give the batch `row_count` and `select_rows(rows)`. gradmill.grad needs neither."
        )
    return sizes.pop()


def _sizes(batch: Any) -> Iterator[int]:
    if isinstance(batch, PackedSequence):
        yield int(batch.batch_sizes[0])
    elif isinstance(batch, Tensor | np.ndarray):
        yield from batch.shape[:1]
    elif isinstance(batch, Mapping):
        for part in batch.values():
            # Under a key, a list has an entry for each sample: texts, or tensors of their own sizes.
            yield from [len(part)] if _is_column(part) else _sizes(part)
    elif isinstance(batch, tuple | list):
        for part in batch:
            yield from [len(part)] if _is_column(part) else _sizes(part)
    elif dataclasses.is_dataclass(batch):
        yield from _sizes(vars(batch))


def _is_column(part: Any) -> bool:
    """Whether a list or tuple inside a batch has an entry for each sample, rather than one for each field."""
    if type(part) not in (list, tuple) or not part:
        return False
    if all(isinstance(item, str | bytes | int | float) for item in part):
        return True
    return all(isinstance(item, Tensor) for item in part) and len({item.shape[:1] for item in part}) > 1


def take(batch: Any, rows: Sequence[int]) -> Any:
    if hasattr(batch, "select_rows"):
        return batch.select_rows(list(rows))
    index = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)

    def pick(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            sequences = unpack_sequence(part)
            return pack_sequence([sequences[row] for row in rows], enforce_sorted=False)
        if isinstance(part, Tensor) and part.layout != torch.strided:
            return part.to_sparse_coo().index_select(0, torch.tensor(list(rows))).to_sparse(layout=part.layout)
        if isinstance(part, Tensor | np.ndarray):
            return part[index] if part.ndim else part
        if part is not batch and _is_column(part):
            return type(part)(part[row] for row in rows)
        return _rebuilt(part, pick)

    return pick(batch)


def converted(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The batch on a device, fit for autograd, with its floats in `dtype` if one is given."""
    if dtype is None and all(t.device == device and not t.is_inference() for t in tensors(batch)):
        return batch

    def convert(part: Any) -> Any:
        if isinstance(part, PackedSequence):
            order = [None if index is None else index.to(device) for index in part[2:]]
            return PackedSequence(convert(part.data), part.batch_sizes, *order)
        if not isinstance(part, Tensor):
            return _rebuilt(part, convert)
        floats = dtype if part.is_floating_point() else None
        return part.to(device, floats, non_blocking=part.is_cpu, copy=part.is_inference())

    return convert(batch)


def copied(batch: Any) -> Any:
    """For one forward pass, which may change its batch: rows are run again after a failure, and in the audit."""
    if isinstance(batch, Tensor):
        return (batch.detach().requires_grad_() if batch.requires_grad else batch).clone()
    if isinstance(batch, PackedSequence):
        return PackedSequence(copied(batch.data), *batch[1:])
    return _rebuilt(batch, copied)


def _rebuilt(container: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(container, MutableMapping):
        new = copy.copy(container)
        for key, value in container.items():
            new[key] = change(value)
        return new
    if isinstance(container, Mapping):
        return {key: change(value) for key, value in container.items()}
    if isinstance(container, tuple | list):
        parts = [change(part) for part in container]
        return type(container)(*parts) if hasattr(container, "_fields") else type(container)(parts)
    if hasattr(container, "__dict__") and (dataclasses.is_dataclass(container) or hasattr(container, "select_rows")):
        new = copy.copy(container)
        vars(new).update({key: change(value) for key, value in vars(container).items()})
        return new
    return container
