"""One forward and one backward pass over samples that fit in memory together."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradmill.engine.backward import Pass, explained
from gradmill.engine.functional import loss_vector
from gradmill.engine.graph import Graph
from gradmill.engine.reducers import Form
from gradmill.engine.results import Losses, LossFunction
from gradmill.engine.separation import separate
from gradmill.engine.state import checkpoints_inlined, gradients_set_aside, nothing_hidden
from gradmill.errors import Refusal

_NEEDS = {"output": "output", "input_gradient": "input", "token_loss": "tokens", "token_gradient": "tokens"}


@dataclass
class Chunk:
    """A chunk's results. It holds nothing of the graph."""

    loss: Tensor
    param_norms: Tensor  # [B, parameters], float64
    gradient: Tensor | None
    extra: dict[str, list[Tensor]] = field(default_factory=dict)
    kinds: frozenset[str] = frozenset()
    epsilon: float = 0.0
    held_bytes: int = 0
    slow: dict[int, str] = field(default_factory=dict)
    missing: set[int] = field(default_factory=set)


def forward(model: nn.Module, loss_fn: LossFunction, batch: Any, count: int) -> Losses:
    with checkpoints_inlined():
        found = loss_fn(model, batch)
    losses = found if isinstance(found, Losses) else Losses(found)
    losses.per_sample = loss_vector(losses.per_sample, count)
    return losses


def differentiate(losses: Losses, form: Form, extra: tuple[str, ...], out: Tensor | None) -> Chunk:
    for name in extra:
        if name in _NEEDS and getattr(losses, _NEEDS[name]) is None:
            raise Refusal(
                f"The extra {name!r} needs a loss function that returns gradmill.Losses with `{_NEEDS[name]}`."
            )
    layout, each = form.layout, losses.per_sample
    count = len(each)
    reducer = form.reducer(count, out)
    chunk = Chunk(each.detach(), each.new_empty(0), reducer.out, missing=set(range(len(layout))))
    if "output" in extra and losses.output is not None:
        chunk.extra["output"] = list(losses.output.detach().reshape(count, -1).to(layout.dtype, copy=True))
    if "token_loss" in extra and losses.tokens is not None:
        chunk.extra["token_loss"] = _unpadded(losses.tokens.detach(), losses.token_mask)
    if "token_gradient" in extra:
        chunk.extra["token_gradient"] = _token_gradients(losses, form)

    inputs = [losses.input] if "input_gradient" in extra and losses.input is not None else []
    if any(not tensor.requires_grad for tensor in inputs):
        raise Refusal("`Losses.input` does not require grad. Call requires_grad_() on it before the forward pass.")
    at_input = [torch.zeros_like(tensor) for tensor in inputs]
    if each.requires_grad:
        graph = Graph(each, layout.parameters)
        with explained(each.device), nothing_hidden(layout, graph):
            separation = separate(graph, count)
        if inputs and separation.entangled:
            at_input = list(torch.autograd.grad(each.sum(), inputs, retain_graph=True, materialize_grads=True))
            inputs = []
        walk = Pass(separation, reducer, alone=True)
        handles = [tensor.register_hook(lambda found: at_input.__setitem__(0, found)) for tensor in inputs]
        with gradients_set_aside([tensor for tensor in inputs if tensor.is_leaf]), nothing_hidden(layout, graph):
            walk.run(each, None, retain_graph=False, also=inputs)
        for handle in handles:
            handle.remove()
        chunk.kinds, chunk.epsilon = graph.kinds(), graph.epsilon()
        chunk.slow, chunk.missing = walk.slow, graph.missing()
        chunk.held_bytes = separation.elements() * layout.dtype.itemsize
    if at_input:
        chunk.extra["input_gradient"] = [row.flatten() for row in _unpadded(at_input[0], losses.input_mask)]
    chunk.param_norms = reducer.finish()
    return chunk


def _unpadded(rows: Tensor, mask: Tensor | None) -> list[Tensor]:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    return list(rows) if mask is None else list(rows[mask.bool()].split(mask.sum(1).long().tolist()))


def _token_gradients(losses: Losses, form: Form) -> list[Tensor]:
    """One backward pass for each target position, across the batch: a token's loss reaches every position before it."""
    tokens = losses.tokens
    assert tokens is not None
    form = form if form.sketch else Form(form.layout, "norm")
    counted = torch.ones_like(tokens, dtype=torch.bool) if losses.token_mask is None else losses.token_mask.bool()
    rank, lengths = counted.cumsum(1) * counted, counted.sum(1)
    separation = separate(Graph(tokens, form.layout.parameters), len(tokens)) if tokens.requires_grad else None
    found = []
    for position in range(1, int(lengths.max()) + 1):
        reducer = form.reducer(len(tokens))
        if separation:
            Pass(separation, reducer, alone=True).run(tokens, (rank == position).to(tokens.dtype), retain_graph=True)
        norms = reducer.finish().norm(dim=1)
        found.append(norms.to(form.layout.dtype) if reducer.out is None else reducer.out)
    return [rows[:length].clone() for rows, length in zip(torch.stack(found, 1), lengths.tolist())]
