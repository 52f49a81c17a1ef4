"""Which sample owns each element of a cotangent.

A claim may name an owner for an element that is zero: that changes no gradient. It never omits one.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
NOBODY = -1


class Regular(NamedTuple):
    """Position p of `axis` belongs to sample `p // run % count`."""

    axis: int
    run: int = 1


class ListedOwners:
    """Owners listed one by one, in a CPU tensor that broadcasts to the cotangent's shape."""

    __slots__ = ("settled", "values")

    def __init__(self, values: Tensor, settled: bool = False) -> None:
        self.values = values
        self.settled = settled  # already in its simplest form


Owners = Regular | ListedOwners | int  # an int is the one sample that owns every element


def varying_axes(owners: Owners) -> Sequence[int]:
    if isinstance(owners, Regular):
        return (owners.axis,)
    if isinstance(owners, ListedOwners):
        return [axis for axis, size in enumerate(owners.values.shape) if size > 1]
    return ()


def tabulate(owners: Owners, shape: Shape, count: int) -> Tensor:
    if isinstance(owners, ListedOwners):
        return owners.values
    if isinstance(owners, Regular):
        return _along(_pattern(shape[owners.axis], owners.run, count), owners.axis, len(shape))
    return torch.full([1] * len(shape), owners, dtype=torch.int32)


def merge(first: Owners, second: Owners, shape: Shape, count: int) -> Owners | None:
    """The owners of a sum of two cotangents, or None if an element then belongs to two samples."""
    if first == second:
        return first
    a, b = tabulate(first, shape, count), tabulate(second, shape, count)
    if ((a != b) & (a != NOBODY) & (b != NOBODY)).any():
        return None
    for complete in (first, second):
        if not isinstance(complete, ListedOwners):
            return complete
    return ListedOwners(torch.maximum(a, b))


def moved(owners: ListedOwners, axes: Sequence[int], ndim: int) -> ListedOwners:
    """The same table with its varying axes at `axes` of a tensor with `ndim` axes."""
    if ndim == owners.values.ndim and axes == varying_axes(owners):
        return owners
    values = owners.values.squeeze()
    shape = [1] * ndim
    for axis, size in zip(axes, values.shape):
        shape[axis] = size
    return ListedOwners(values.permute(sorted(range(len(axes)), key=axes.__getitem__)).reshape(shape), owners.settled)


def reshaped(owners: Owners, shape: Shape, new: Shape, count: int) -> Owners:
    """The owners of the same elements, in the same order, under another shape."""
    if isinstance(owners, int):
        return owners
    if isinstance(owners, Regular):
        run, stride = owners.run * prod(shape[owners.axis + 1 :]), 1
        for axis in range(len(new) - 1, -1, -1):
            if run % stride == 0 and stride * new[axis] % (run * count) == 0:
                return Regular(axis, run // stride)
            stride *= new[axis]
    lead = max(varying_axes(owners), default=-1) + 1
    run, new_lead = prod(shape[lead:]), len(new)
    while new_lead and run % new[new_lead - 1] == 0:
        new_lead -= 1
        run //= new[new_lead]
    values = tabulate(owners, shape, count).expand(*shape[:lead], *[1] * (len(shape) - lead))
    return compact(values.reshape(-1).repeat_interleave(run).view([*new[:new_lead], *[1] * (len(new) - new_lead)]))


def compact(values: Tensor) -> ListedOwners:
    """A table without the axes along which nothing changes."""
    for axis in reversed(range(values.ndim)):
        if values.shape[axis] > 1 and torch.equal(values, (first := values.narrow(axis, 0, 1)).expand_as(values)):
            values = first
    return ListedOwners(values.cpu().contiguous())


def settle(owners: ListedOwners, count: int) -> Owners:
    """The simplest claim that covers a table: one owner, a regular axis, one listed axis, or a few."""
    values = owners.values
    axes = varying_axes(owners)
    if not axes:
        return ListedOwners(values, True) if (owner := int(values)) == NOBODY else owner
    lines = []
    for axis in axes:
        line = _collapse(values, [other for other in axes if other != axis])
        if line is not None:
            lines.append(line)
            if run := regular_run(line.flatten(), count):
                # Gaps stay gaps: claiming them could clash with another path's owners.
                return ListedOwners(line, True) if (line == NOBODY).any() else Regular(axis, run)
    if lines:
        return ListedOwners(lines[0], True)
    for axis in reversed(axes):
        if (narrower := _collapse(values, [axis])) is not None:
            values = narrower
    return ListedOwners(values, True)


def regular_run(line: Tensor, count: int) -> int | None:
    """The run of a regular layout that agrees with a line of owners wherever it has one."""
    if len(line) % count or not len(line):
        return None
    each = len(line) // count
    for run in dict.fromkeys((each, 1, int((line != line[0]).int().argmax()))):
        if run and each % run == 0 and ((line == _pattern(len(line), run, count)) | (line == NOBODY)).all():
            return run
    return None


def _collapse(values: Tensor, axes: list[int]) -> Tensor | None:
    if not axes:
        return values
    owner = values.amax(axes, keepdim=True)
    return owner if ((values == owner) | (values == NOBODY)).all() else None


def _pattern(length: int, run: int, count: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32) // run % count


def _along(line: Tensor, axis: int, ndim: int) -> Tensor:
    return line.view([-1 if other == axis else 1 for other in range(ndim)])
