"""Per-sample gradients from the backward pass of a user's own training loop."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from gradmill.engine.backward.backward import Pass, explained
from gradmill.engine.functional import RowCheck, per_sample, separated
from gradmill.engine.graph.separation import Separation
from gradmill.engine.layout import Layout, Selection
from gradmill.engine.reduce.reducer import Reduction, reducer_for
from gradmill.errors import Refusal
from gradmill.spec import GradientSpec, Sketch
from gradmill.status import Status

if TYPE_CHECKING:
    from gradmill.store.appender import Appender

_RECHECK_STEPS = 500  # a hook that clips may only start to bite late in training


@dataclass
class Step:
    """Rows are the gradients of the samples' own losses: no weight, mean or loss scale is in them."""

    index: int
    total_norm: Tensor  # of what this call added to the selected parameters' `.grad`, unscaled
    loss: Tensor  # [B]
    norm: Tensor  # [B]
    gradient: Tensor | None  # [B, width]; None for norms alone


class Recorder:
    """Stands in for `losses.mean().backward()`, and writes a run with a `step` column if it has a path.

    Rows are safe on disk after `flush()`, after `flush_seconds`, on leaving the `with` block, and when Python exits.
    """

    def __init__(
        self,
        model: nn.Module,
        path: str | os.PathLike[str] | None = None,
        form: str | None = None,
        params: Selection | None = None,
        sketch: Sketch | None = None,
        *,
        exclude: Selection = (),
        last: int | None = None,
        dtype: str = "float32",
        overwrite: bool = False,
        resume: bool = False,
        flush_seconds: float = 30.0,
    ) -> None:
        self._model = model
        self.layout = Layout.select(model, params, exclude, last)
        for entry, parameter in zip(self.layout, self.layout.parameters):
            if not parameter.requires_grad:
                raise Refusal(f"{entry.name} is frozen, so training gives it no gradient. Unfreeze it, or exclude it.")
        spec = GradientSpec.of(form or ("sketch" if sketch else "norm"), sketch)
        self._reducer = reducer_for(self.layout, spec)
        self._needs_own_pass: dict[object, bool] = {}
        self._step = self._rows = 0
        self._appender: Appender | None = None
        if path is not None:
            from gradmill.store import appender  # pyarrow is slow to import

            options: dict[str, Any] = {"overwrite": overwrite, "resume": resume, "flush_seconds": flush_seconds}
            self._appender = appender.Appender(path, self.layout, spec, dtype, **options)
            self._step = self._appender.next_step

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._appender:
            self._appender.close(finished=error_type is None)

    def close(self) -> None:
        self.__exit__(None)

    def flush(self) -> None:
        if self._appender:
            self._appender.flush()

    def backward(
        self,
        losses: Tensor,
        ids: Sequence[int] | Sequence[str] | np.ndarray | Tensor | None = None,
        weights: Tensor | Sequence[float] | float | None = None,
        scaler: Any = None,
        retain_graph: bool = False,
    ) -> Step:
        """Adds the gradient of `losses.mean()`, or of `(losses * weights).sum()`, to `.grad`.

        Without `ids`, rows are numbered from 0 in the order they come. `scaler` is a `torch.amp.GradScaler`.
        """
        losses = per_sample(losses)
        count = len(losses)
        if ids is not None and len(ids) != count:
            raise Refusal(f"There are {len(ids)} ids for {count} losses. Give one id for each sample.")
        if not count:
            raise Refusal("The batch is empty, and the mean of no losses has no gradient. Skip this step.")
        shares = None if weights is None else _shares(weights, losses)
        objective = losses.mean() if shares is None else (losses * shares).sum()
        scale = 1.0
        if scaler is not None:
            objective, scale = scaler.scale(objective), scaler.get_scale()
        # The cotangent that each loss gets, with the rounding of its dtype.
        factors = torch.full_like(losses, scale / count) if shares is None else (shares * scale).to(losses).detach()

        self.layout.follow(self._model)
        separation = separated(losses, self.layout)
        unit = 1.0 if scale == 1 else scale / 2 ** count.bit_length()
        if self._own_pass(separation, losses, factors, unit, shares):
            norms, rows = self._rows_apart(separation, losses, torch.full_like(losses, unit))
            total = self._train(objective, retain_graph)
        else:
            reduction = self._reducer.start(count)
            with Pass(separation, reduction).listening():
                total = self._train(objective, retain_graph)
            norms, rows = _unweighted(reduction, factors)

        dtype = self.layout.dtype
        step = Step(self._step, total / scale, losses.detach(), torch.linalg.vector_norm(norms, dim=1).to(dtype), rows)
        if self._appender:
            self._write(self._appender, step, range(self._rows, self._rows + count) if ids is None else ids)
        self._step += 1
        self._rows += count
        return step

    def _own_pass(
        self, separation: Separation, losses: Tensor, factors: Tensor, unit: float, shares: Tensor | None
    ) -> bool:
        """Whether the rows need a pass of their own, because training's cannot be divided by its weights."""
        graph = separation.graph
        forced = bool(separation.entangled) or any(p._backward_hooks for p in self.layout.parameters)
        if shares is not None:  # weights with a graph of their own send more gradient to the losses
            forced = forced or shares.requires_grad or not factors.abs().min() > 1e-4 * factors.abs().max()
        kind = graph.kinds(), len(graph.missing()), len(losses) > 1, forced
        if self._step % _RECHECK_STEPS == 0:
            self._needs_own_pass.clear()
        if kind not in self._needs_own_pass:
            if frozen := [e.name for e, p in zip(self.layout, self.layout.parameters) if not p.requires_grad]:
                warnings.warn(
                    f"Frozen since recording began, and recorded as zeros: {', '.join(frozen)}.", stacklevel=3
                )
            check = RowCheck(self._reducer, separation, losses, unit)
            apart = forced or check.failure(*self._rows_apart(separation, losses, factors)) is not None
            if apart and not separation.entangled:
                check.require(*self._rows_apart(separation, losses, torch.full_like(losses, unit)))
            self._needs_own_pass[kind] = apart
        return self._needs_own_pass[kind]

    def _rows_apart(self, separation: Separation, losses: Tensor, factors: Tensor) -> tuple[Tensor, Tensor | None]:
        reduction = self._reducer.start(len(losses))
        Pass(separation, reduction).run(losses, factors, retain_graph=True)
        return _unweighted(reduction, factors)

    def _train(self, objective: Tensor, retain_graph: bool) -> Tensor:
        """The plain backward pass, and the norm of what it adds to `.grad`."""
        parameters = [parameter for parameter in self.layout.parameters if parameter.requires_grad]
        added: list[Tensor] = []
        fresh = all(p.grad is None and not p._post_accumulate_grad_hooks for p in parameters)
        handles = [] if fresh else [get_gradient_edge(p).node.register_prehook(added.extend) for p in parameters]
        try:
            with explained(objective.device):
                objective.backward(retain_graph=retain_graph)
        finally:
            for handle in handles:
                handle.remove()
        if fresh:
            added = [parameter.grad for parameter in parameters if parameter.grad is not None]
        parts = [part.coalesce().values() if part.is_sparse else part for part in added if part is not None]
        if not parts:
            return objective.new_zeros(())
        norms = torch._foreach_norm(parts, dtype=self.layout.dtype)
        return torch.linalg.vector_norm(torch.stack([norm.to(self.layout.device) for norm in norms]))

    def _write(self, appender: "Appender", step: Step, ids: Any) -> None:
        loss, norm = step.loss.to(step.norm).numpy(force=True), step.norm.numpy(force=True)
        status = [Status.OK.value] * len(loss)
        error: list[str | None] = [None] * len(loss)
        for row in np.flatnonzero(~(np.isfinite(loss) & np.isfinite(norm))):
            status[row], error[row] = Status.NON_FINITE.value, "The loss or the gradient holds a NaN or an infinity."
        appender.append(
            step.index,
            ids.numpy(force=True) if isinstance(ids, Tensor) else ids,
            loss,
            norm,
            None if step.gradient is None else step.gradient.numpy(force=True),
            status,
            error,
        )


def _shares(weights: Tensor | Sequence[float] | float, losses: Tensor) -> Tensor:
    shares = weights.to(losses.device) if isinstance(weights, Tensor) else losses.new_tensor(weights)
    if shares.ndim and shares.shape != losses.shape:
        raise Refusal(
            f"The weights have the shape {list(shares.shape)}. Give one for each of the {len(losses)} losses."
        )
    return shares.expand_as(losses)


def _unweighted(reduction: Reduction, factors: Tensor) -> tuple[Tensor, Tensor | None]:
    norms = reduction.finish()
    factors = factors.to(norms.device)[:, None]
    return norms / factors.abs(), None if reduction.out is None else reduction.out.div_(factors)
