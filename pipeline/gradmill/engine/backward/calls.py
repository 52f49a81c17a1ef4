"""Calling one autograd node by hand, without disturbing the backward passes to come."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import GraphExecGroup

from gradmill.engine.backward.batch_norm import safe_cotangents
from gradmill.engine.graph.graph import Vertex
from gradmill.errors import Refusal

T = TypeVar("T")
# Cotangents are kept dense, which other nodes of sparse tensors accept.
_WANT_SPARSE = frozenset(["SparseSoftmaxBackward0", "SparseLogSoftmaxBackward0", "SparseSparseMatmulBackward0"])


def call(vertex: Vertex, cotangents: Sequence[Tensor | None], arguments: Iterable[int]) -> dict[int, Tensor]:
    """The gradients of some of a node's arguments, in their own shapes. One that is zero may be absent."""
    node = vertex.node
    # A checkpointed block gives each saved tensor once to a group, so every call has a group of its own.
    with torch.no_grad(), GraphExecGroup(), contexts_preserved([vertex]):
        if vertex.is_python:
            filled = [
                torch.zeros(vertex.shapes[slot], **vertex.like(slot)) if given is None else given.clone()
                for slot, given in enumerate(cotangents)
            ]
            # It answers for every argument of `forward`, but has edges for the tensors alone.
            needed = (out for out, needs in zip(_as_tuple(node.apply(*filled)), node.needs_input_grad) if needs)
            outputs: tuple[Any, ...] = tuple(
                None if child is None else next(needed) for child, _ in node.next_functions
            )
        elif vertex.name in _WANT_SPARSE:
            outputs = _as_tuple(node(*[x if x is None else x.to_sparse() for x in cotangents]))
        else:
            outputs = _as_tuple(node(*safe_cotangents(node, cotangents)))
    return {k: _fitted(outputs[k], *vertex.edges[k]) for k in arguments if outputs[k] is not None}


def unpruned(work: Callable[[], T], device: torch.device) -> T:
    """Runs `work` where nodes compute all their outputs: in a backward pass they skip the edges that it pruned."""
    results = []
    anchor = torch.zeros((), device=device, requires_grad=True)
    anchor.register_hook(lambda _: results.append(work()))
    with torch.autograd.set_multithreading_enabled(False):  # another device's thread may be waiting for this one
        anchor.backward()
    return results.pop()


@contextmanager
def contexts_preserved(vertices: Iterable[Vertex]) -> Iterator[None]:
    """Lets Python functions use up copies of what they keep on `ctx`, so that they can run again."""
    kept = [(state, dict(state)) for vertex in vertices if vertex.is_python and (state := vars(vertex.node))]
    for state, original in kept:
        state.update({key: _copied(value) for key, value in original.items()})
    try:
        yield
    finally:
        for state, original in kept:
            state.clear()
            state.update(original)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value if value.requires_grad else value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return copy.copy(value) if isinstance(value, np.ndarray) else value


def _as_tuple(outputs: Any) -> tuple[Any, ...]:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _fitted(gradient: Tensor, child: Vertex, slot: int) -> Tensor:
    """Undoes broadcasts and promotions, as autograd does between two nodes."""
    if gradient.is_nested:
        raise Refusal("The forward pass uses nested tensors, which have no fixed shape. Pad and mask them instead.")
    if gradient.layout != torch.strided:
        gradient = gradient.to_dense()
    if gradient.is_complex() and not child.like(slot)["dtype"].is_complex:
        gradient = gradient.real
    return gradient.sum_to_size(child.shapes[slot])
