"""One forward and one backward pass over samples that fit in memory together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradmill.engine import batches
from gradmill.engine.backward.backward import Pass, explained
from gradmill.engine.functional import loss_vector
from gradmill.engine.graph.graph import Graph
from gradmill.engine.graph.separation import Separation, separate
from gradmill.engine.reduce.reducer import Reducer, reducer_for
from gradmill.engine.results import Losses, LossFunction
from gradmill.engine.state import checkpoints_inlined, gradients_set_aside, hooks_noted, nothing_hidden, prepared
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


class Forward:
    """Forward passes that all start from the same weights, and leave their batch as it was."""

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.hooked = False  # whether gradient hooks have been seen on the model's modules or activations
        self._rewind: Callable[[], None] = lambda: None

    @property
    def device(self) -> torch.device:
        """Where a batch goes: to the first layers of a model that is spread over several devices."""
        return next(self.model.parameters()).device

    @contextmanager
    def ready(self, selected: Sequence[Tensor]) -> Iterator[None]:
        self.hooked |= any(module._backward_hooks or module._backward_pre_hooks for module in self.model.modules())
        with prepared(self.model, selected) as self._rewind:
            yield

    def __call__(self, batch: Any, count: int) -> Losses:
        self._rewind()
        with checkpoints_inlined(), hooks_noted() as hooks:
            found = self.loss_fn(self.model, batches.copied(batch))
        self.hooked |= bool(hooks)
        losses = found if isinstance(found, Losses) else Losses(found)
        losses.per_sample = loss_vector(losses.per_sample, count)
        return losses


def differentiate(losses: Losses, reducer: Reducer, extra: tuple[str, ...], out: Tensor | None, hooked: bool) -> Chunk:
    """A `hooked` chunk is one sample, and goes through plain autograd: a hook need not be linear, or row by row."""
    layout, each = reducer.layout, losses.per_sample
    count = len(each)
    for name in _NEEDS.keys() & extra:
        if (needed := getattr(losses, _NEEDS[name])) is None:
            raise Refusal(
                f"The extra {name!r} needs a loss function that returns gradmill.Losses with `{_NEEDS[name]}`."
            )
        if needed.shape[:1] != (count,):
            raise Refusal(
                f"`Losses.{_NEEDS[name]}` has the shape {list(needed.shape)}, and needs one row for each of the "
                f"{count} samples. Put the samples on its first axis."
            )
    reduction = reducer.start(count, out)
    chunk = Chunk(each.detach(), each.new_empty(0), reduction.out, missing=set(range(len(layout))))
    if "output" in extra and losses.output is not None:
        chunk.extra["output"] = list(losses.output.detach().reshape(count, -1).to(layout.dtype, copy=True))
    if "token_loss" in extra and losses.tokens is not None:
        chunk.extra["token_loss"] = _unpadded(losses.tokens.detach(), losses.token_mask)
    if "token_gradient" in extra:
        chunk.extra["token_gradient"] = _token_gradients(losses, reducer, hooked)

    inputs = [losses.input] if "input_gradient" in extra and losses.input is not None else []
    if any(not tensor.requires_grad for tensor in inputs):
        raise Refusal("`Losses.input` does not require grad. Call requires_grad_() on it before the forward pass.")
    at_input = [torch.zeros_like(tensor) for tensor in inputs]
    if each.requires_grad:
        graph = Graph(each, layout.parameters)
        with explained(each.device), nothing_hidden(layout, graph):
            separation = _separated(graph, count, hooked)
        if inputs and separation.entangled:
            at_input = list(torch.autograd.grad(each.sum(), inputs, retain_graph=True, materialize_grads=True))
            inputs = []
        walk = Pass(separation, reduction, alone=True)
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
    chunk.param_norms = reduction.finish()
    return chunk


def _separated(graph: Graph, count: int, hooked: bool) -> Separation:
    return Separation(graph, count, entangled="a gradient hook") if hooked else separate(graph, count)


def _unpadded(rows: Tensor, mask: Tensor | None) -> list[Tensor]:
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    if mask is None:
        return list(rows)
    mask = mask.cpu().bool()  # the one wait for the device
    places = mask.flatten().nonzero()[:, 0].to(rows.device, non_blocking=True)
    return list(rows.flatten(0, mask.ndim - 1).index_select(0, places).split(mask.flatten(1).sum(1).tolist()))


def _token_gradients(losses: Losses, reducer: Reducer, hooked: bool) -> list[Tensor]:
    """One backward pass for each target position, across the batch: a token's loss reaches every position before it."""
    tokens = losses.tokens
    assert tokens is not None
    reducer = reducer if reducer.spec.sketch else reducer_for(reducer.layout, "norm")
    counted = torch.ones_like(tokens, dtype=torch.bool) if losses.token_mask is None else losses.token_mask.bool()
    rank, lengths = counted.cumsum(1) * counted, counted.sum(1).tolist()
    separation = (
        _separated(Graph(tokens, reducer.layout.parameters), len(tokens), hooked) if tokens.requires_grad else None
    )
    found = []
    for position in range(1, max(*lengths, 1) + 1):
        reduction = reducer.start(len(tokens))
        if separation:
            Pass(separation, reduction, alone=True).run(tokens, (rank == position).to(tokens.dtype), retain_graph=True)
        norms = reduction.finish().norm(dim=1)
        found.append(norms.to(reducer.layout.dtype) if reduction.out is None else reduction.out)
    return [rows[:length].clone() for rows, length in zip(torch.stack(found, 1), lengths)]
