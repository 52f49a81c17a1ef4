"""Checks rows against plain autograd on one sample alone, and confirms a mismatch before it stops a run."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gradmill.engine import batches
from gradmill.engine.checks.comparison import (
    Difference,
    PlainPass,
    Row,
    difference,
    reduced,
    row_difference,
    stream_gradients,
    tolerance,
)
from gradmill.engine.chunk import Forward, differentiate
from gradmill.engine.devices import free_memory
from gradmill.engine.graph.graph import leaves
from gradmill.engine.reduce.reducer import Reducer, reducer_for
from gradmill.engine.state import gradients_set_aside, in_float64, is_about_types
from gradmill.errors import is_out_of_memory

_FURTHER = 4  # samples consulted after a mismatch
_COARSE = {False: 0.02, True: 0.5}  # what most samples may differ by in float32, and in half precision


class Auditor:
    def __init__(self, forward: Forward, reducer: Reducer) -> None:
        self.forward = forward
        self.model = forward.model
        self.reducer = reducer
        # How the engine ran the last chunk, so that a second look runs it alike.
        self.epsilon = 0.0
        self.most_rows = 1
        self._excused = 0.0  # the largest error that has been put down to rounding
        self._random = random.Random(0)

    def failure(
        self, batch: Any, rows: Sequence[int], norms: Tensor, gradient: Tensor | None, samples: int = 1
    ) -> str | None:
        """What is wrong with the results for `rows` of a batch, judged by a few of them. The model is prepared."""
        if gradient is not None:
            self.epsilon = max(self.epsilon, torch.finfo(gradient.dtype).eps)
        allowed = max(tolerance(self.epsilon), 2 * self._excused)
        # A nearly saturated sample's gradient is mostly rounding, so the larger half is the better witness.
        sizes = norms.sum(1).tolist()
        rows = sorted(rows, key=sizes.__getitem__, reverse=True)
        rows, neighbours = rows[: max(len(rows) // 2, samples + _FURTHER)], rows
        order = self._random.sample(rows, min(len(rows), samples + _FURTHER))
        if samples > 1:  # where capacity is limited, the last rows suffer
            order = list(dict.fromkeys([max(rows), *order]))

        def measure(row: int) -> Difference:
            return difference(self.reducer, self._alone(batch, row), Row.of(norms, gradient, row))

        found = {row: measure(row) for row in order[:samples]}
        if all(error <= allowed for error, _ in found.values()):
            return None
        # A ReLU near zero can flip between batch sizes, and half precision is coarse.
        found |= {row: measure(row) for row in order[samples:]}
        row = max(found, key=found.__getitem__)
        typical = sorted(error for error, _ in found.values())[len(found) // 2]
        coarse = _COARSE[self.epsilon > 1e-5]
        exact, rounding = self._in_float64(batch, neighbours, row, order) or (True, 0.0)
        if exact and typical < max(coarse, 8 * rounding):
            self._excused = max(self._excused, min(found[row].error, coarse / 2))
            return None
        return self._diagnosis(batch, row, found[row])

    def _alone(self, batch: Any, row: int, dtype: torch.dtype | None = None) -> PlainPass:
        """The pass goes to every leaf, and so also reaches parameters that a graph hides."""
        parameters = self.reducer.layout.parameters
        sample = batches.converted(batches.take(batch, [row]), self.forward.device, dtype)

        def plain(take: Any) -> None:
            loss = self.forward(sample, 1).per_sample
            others = list(set(leaves(loss)) - set(parameters))
            if loss.requires_grad:
                with gradients_set_aside([*parameters, *others]):
                    stream_gradients(loss, parameters, take, others)

        return plain

    def _in_float64(
        self, batch: Any, rows: Sequence[int], row: int, witnesses: Sequence[int]
    ) -> tuple[bool, float] | None:
        """Whether a row's mismatch goes away, and how far plain autograd itself moves. None if the model cannot."""
        layout = self.reducer.layout
        if 32 * sum(parameter.numel() for parameter in self.model.parameters()) > free_memory(layout.device):
            return None
        # As much of the batch as a chunk held, in its order. The largest neighbour keeps any padding in place.
        largest = max(rows[:256], key=lambda r: sum(t.numel() for t in batches.tensors(batches.take(batch, [r]))))
        hooked = self.forward.hooked
        together = [row] if hooked else sorted({row, largest, *sorted(rows)[: max(self.most_rows, 3)]})
        place = together.index(row)
        reducer = self.reducer if self.reducer.spec.sketch else reducer_for(layout, "sketch")
        rounded = {witness: reduced(reducer, self._alone(batch, witness)) for witness in witnesses}
        try:
            with in_float64(self.model), torch.autocast(layout.device.type, enabled=False):
                layout.refresh()
                part = batches.converted(batches.take(batch, together), self.forward.device, torch.float64)
                chunk = differentiate(self.forward(part, len(together)), reducer, (), None, hooked)
                assert chunk.gradient is not None
                plain = self._alone(batch, row, torch.float64)
                error, _ = difference(reducer, plain, Row.of(chunk.param_norms, chunk.gradient, place))
                moves = [difference(reducer, self._alone(batch, w, torch.float64), rounded[w]) for w in witnesses]
        except (RuntimeError, TypeError, MemoryError) as problem:
            if isinstance(problem, torch.AcceleratorError):
                raise
            if is_out_of_memory(problem) or is_about_types(problem):
                return None
            raise
        finally:
            layout.refresh()
        return error <= tolerance(chunk.epsilon), max(moves).error

    def _diagnosis(self, batch: Any, row: int, found: Difference) -> str:
        opening = f"A sample's gradient of {found.where} differs by {found.error:.1e} from that of the sample run alone"
        first, second = (reduced(self.reducer, self._alone(batch, row)) for _ in range(2))
        if row_difference(self.reducer.layout, first, second).error > tolerance(self.epsilon):
            return (
                f"{opening}, and two such runs differ too: the forward pass is random even in eval mode. Make dropout "
                "follow `self.training`, or put the noise in the data."
            )
        for name, module in self.model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                return (
                    f"{opening}: {name} is a BatchNorm with no running statistics, so each sample depends on its "
                    "neighbours. Give it running statistics, or use GroupNorm."
                )
        return (
            f"{opening}, so it depends on its neighbours in the batch. Look for a loss over pairs of samples or one "
            "divided by the batch's size, padding that is not masked, statistics of the batch, or a rule or "
            "custom `backward` that mixes rows. For gradients within one given batch, use gradmill.grad."
        )
