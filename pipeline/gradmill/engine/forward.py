"""Forward passes that all start from the same model, and leave their batch as it was."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from gradmill.engine import batches
from gradmill.engine.draws import Draws
from gradmill.engine.hooks import PassHooks
from gradmill.engine.preparation import Habits, Prepared, prepared
from gradmill.engine.results import Losses, LossFunction, loss_vector
from gradmill.engine.samples import Samples
from gradmill.engine.state import Snapshot
from gradmill.errors import Refusal, is_resource_error, listed

_IN_USE = threading.RLock()  # some of torch's flags belong to the whole process


def is_machine_error(error: BaseException) -> bool:
    """Whether an error says nothing about the model, so that no trial may take it for an answer."""
    return isinstance(error, torch.AcceleratorError) or is_resource_error(error)


class Forward:
    state: Prepared  # while it is ready

    def __init__(self, model: nn.Module, loss_fn: LossFunction) -> None:
        self.model, self.loss_fn = model, loss_fn
        self.habits = Habits()
        self.selected: Sequence[Tensor] = ()
        self.hooks = PassHooks(one_sample=False)  # of the last pass
        self.hooks_act = False
        self.draws = Draws()
        self.dependence: str | None = None  # what is known to make a sample depend on its neighbours
        self._preparation = ExitStack()
        self._has_run = False
        self._squeezes = False

    @property
    def device(self) -> torch.device:
        """Where a batch goes: to the first layers of a model that is spread over several devices."""
        devices = (parameter.device for parameter in self.model.parameters() if not parameter.is_meta)
        return next(devices, torch.device("cpu"))

    @property
    def one_at_a_time(self) -> bool:
        return self.hooks_act or self.draws.matter or self.dependence is not None

    @contextmanager
    def ready(self, selected: Sequence[Tensor]) -> Iterator[None]:
        with _IN_USE, self._preparation:
            self.selected = selected
            self.adopt(self.habits)
            yield

    def adopt(self, habits: Habits) -> None:
        """Prepares the model anew, for these habits."""
        self.release()
        self.habits, self._has_run = habits, False
        self.state = self._preparation.enter_context(prepared(self.model, self.selected, habits))

    def release(self) -> None:
        """Puts the model back as the user gave it, until the next `adopt`."""
        self._preparation.close()

    @contextmanager
    def changed(self, change: AbstractContextManager[Any]) -> Iterator[None]:
        """Meanwhile, passes start from the model as `change` leaves it."""
        outer = self.state
        outer.snapshot.restore()
        with change:
            self.state = outer._replace(snapshot=Snapshot(outer.modules, outer.snapshot.copied))
            try:
                yield
            finally:
                self.state.snapshot.restore()
                self.state = outer

    def __call__(self, samples: Samples) -> Losses:
        losses = self.unchecked(samples)
        snapshot = self.state.snapshot
        if lost := snapshot.lost():
            self.habits = replace(self.habits, written=self.habits.written.union(lost))
            named = [*self.model.named_parameters(), *self.model.named_buffers()]
            names = [name for name, tensor in named if any(tensor is other for other in lost)] or ["a tensor"]
            raise Refusal(
                f"The forward pass changed {listed(names)} in place, which it did not do for the first sample, so "
                "the model is no longer as it was. Load it again, and let it change nothing in eval mode."
            )
        if self.dependence is None and (name := snapshot.moved_statistic()):
            self.dependence = f"the forward pass updates {name}"
        return losses

    def unchecked(self, samples: Samples) -> Losses:
        """A pass whose effects on the model are left to the caller to look at."""
        try:
            return self._run(samples, _KeepsFirstAxis() if self._squeezes and samples.size == 1 else nullcontext())
        except Exception as error:
            if samples.size > 1 or self._squeezes or is_machine_error(error):
                raise
            keeping = _KeepsFirstAxis()
            try:
                losses = self._run(samples, keeping)
            except Exception as again:
                raise again if is_machine_error(again) else error from None
            if not keeping.was_needed:
                raise
            self._squeezes = True
            return losses

    def _run(self, samples: Samples, mode: AbstractContextManager[Any]) -> Losses:
        if self._has_run:
            self.state.snapshot.restore()
        self._has_run = True
        if self.habits.rebuilds_in_eval:
            self.model.train(True)
            self.model.eval()
        self.hooks = PassHooks(one_sample=self.hooks_act)
        batch = batches.copied(samples.batch)
        seeding = self.draws.seeding(samples, self.state.devices)
        with seeding, _checkpoints_inlined(), self.hooks.noting(self.state.modules), mode:
            found = self.loss_fn(self.model, batch)
        losses = found if isinstance(found, Losses) else Losses(found)
        losses.per_sample = loss_vector(losses.per_sample, samples.size)
        if samples.size == 1 and losses.output is not None and losses.output.ndim == 0:
            losses.output = losses.output[None]
        return losses


class _KeepsFirstAxis(TorchFunctionMode):
    """A bare `squeeze()` is meant for the axes after the samples', but takes that one too from a batch of one."""

    was_needed = False

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs and args[0].shape[:1] == (1,):
            self.was_needed = True
            return args[0].squeeze()[None]
        return function(*args, **(kwargs or {}))


@contextmanager
def _checkpoints_inlined() -> Iterator[None]:
    """Runs this thread's re-entrant checkpoints as plain calls, since they hide their parameters from the graph."""
    if "apply" in vars(CheckpointFunction):
        yield
        return
    original, thread = CheckpointFunction.apply, threading.get_ident()

    def apply(block: Callable, keeps_random_state: bool, *inputs: Any) -> Any:
        return block(*inputs) if threading.get_ident() == thread else original(block, keeps_random_state, *inputs)

    CheckpointFunction.apply = staticmethod(apply)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del CheckpointFunction.apply
