"""A built model's outputs on made-up inputs.

Two runs of different data share no row to compare. Before they are scored against each other, their responses show
whether the model's code computed alike in both.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gradmill.seeding import seeded

_NUMBERS = 8  # random projections of the outputs
# The axes of an input that may differ between datasets: none, a sequence's length, or an image's sides.
_RESIZED_AXES: tuple[dict[int, int], ...] = ({}, {1: 4}, {-1: 4}, {-2: 64, -1: 64})


@contextmanager
def calls_of(model: nn.Module) -> Iterator[list[Any]]:
    """Notes the arguments of the model's first call."""
    calls: list[Any] = []

    def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not calls:
            calls.append((args, kwargs))

    if isinstance(model, torch.jit.ScriptModule):  # it takes no hooks
        yield calls
        return
    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


def responses(model: nn.Module, call: Any) -> dict[str, list[float]]:
    """The outputs for each made-up input that the model takes, under a digest of that input's form."""
    leaves, structure = tree_flatten(call)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.numel()]
    # Only an index that the real call has shown to be in range is tried, since another could spoil a device.
    indices = (0, 1) if all(t.is_floating_point() or t.is_complex() or t.max() >= 1 for t in tensors) else (0,)
    found, tried = {}, set()
    for sizes, index in product(_RESIZED_AXES, indices):
        generator = torch.Generator().manual_seed(0)
        made = [_made_up(leaf, sizes, index, generator) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        form = [(t.shape, t.is_floating_point() or index) for t in made if isinstance(t, Tensor)]
        if (key := hashlib.sha256(repr([sorted(call[1]), form]).encode()).hexdigest()[:12]) not in tried:
            tried.add(key)
            if numbers := _response(model, *tree_unflatten(made, structure)):
                found[key] = numbers
    return found


def _made_up(real: Tensor, sizes: dict[int, int], index: int, generator: torch.Generator) -> Tensor:
    shape = [1, *real.shape[1:]][: real.ndim]
    if not real.is_floating_point():
        sizes = {axis: min(size, real.shape[axis]) for axis, size in sizes.items() if real.ndim > len(sizes)}
    for axis, size in sizes.items():
        if real.ndim > len(sizes) + real.is_floating_point():
            shape[axis] = size
    made = torch.rand(shape, generator=generator) * 2 - 1 if real.is_floating_point() else torch.full(shape, index)
    return made.to(real.device, real.dtype)


def _response(model: nn.Module, args: Any, kwargs: Any) -> list[float] | None:
    try:
        with torch.no_grad(), seeded():
            outputs = [leaf for leaf in tree_leaves(model(*args, **kwargs)) if isinstance(leaf, Tensor)]
            output = next(leaf for leaf in outputs if leaf.is_floating_point()).flatten()[: 1 << 16].cpu().double()
    except torch.AcceleratorError:
        raise
    except Exception:  # the model does not take an input of this form
        return None
    directions = torch.randn(_NUMBERS, len(output), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return (directions @ output).tolist() if output.isfinite().all() else None
