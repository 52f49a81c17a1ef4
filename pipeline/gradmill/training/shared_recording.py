"""One recording for all the processes that train a model together. The first of them writes it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch.distributed as dist

from gradmill.errors import GradmillError
from gradmill.status import Status
from gradmill.store.appender import Appender
from gradmill.store.steps import Ids

_T = TypeVar("_T")
_NO_TARGET = "None of the sample's labels counts towards the loss."


class BatchRows(NamedTuple):
    ids: Ids
    loss: np.ndarray
    norm: np.ndarray
    gradient: np.ndarray | None
    has_target: np.ndarray


class SharedRecording:
    """Every process must make the same calls, in the same order."""

    def __init__(self, processes: int, rank: int, open_appender: Callable[[], Appender]) -> None:
        self._processes, self._rank = processes, rank
        self._appender: Appender | None = None

        def open_it() -> tuple[int, int, tuple[str, ...]]:
            self._appender = open_appender()
            return self._appender.next_step, self._appender.rows, self._appender.names

        self.stored_steps, self.stored_rows, self.names = self._on_first(open_it)

    def add_step(self, step: int, batches: list[BatchRows]) -> None:
        """Adds all the rows of an optimizer step at once, so that no part ends in the middle of one."""
        if self._processes > 1:
            gathered: list[Any] | None = [None] * self._processes if self._rank == 0 else None
            dist.gather_object(batches, gathered)
            batches = [batch for own in gathered or () for batch in own]
        if self._appender is None:
            return
        ids: list[Any] = [value for batch in batches for value in batch.ids]
        loss, norm, has_target = (_joined(batches, name) for name in ("loss", "norm", "has_target"))
        self._appender.append(
            step,
            ids,
            loss,
            norm,
            None if batches[0].gradient is None else _joined(batches, "gradient"),
            status=[(Status.OK if counts else Status.NO_TARGET).value for counts in has_target],
            error=[None if counts else _NO_TARGET for counts in has_target],
            await_arrays=lambda: None,  # they are new, and need no copy
        )

    def flush(self) -> None:
        """Only the first process need call this."""
        if self._appender:
            self._appender.flush()

    def finish(self) -> None:
        """Returns in every process once the recording can be read."""
        self._on_first(lambda: self._appender.close() if self._appender else None)

    def abandon(self) -> None:
        """Waits for no other process, since one may be dead."""
        if self._appender:
            self._appender.close(finished=False)

    def _on_first(self, work: Callable[[], _T]) -> _T:
        """The first process does the work, and all of them return its result or raise its error."""
        if self._processes == 1:
            return work()
        outcome: list[Any] = [None]
        if self._rank == 0:
            try:
                outcome = [work()]
            except GradmillError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], GradmillError):
            raise outcome[0]
        return outcome[0]


def _joined(batches: list[BatchRows], name: str) -> np.ndarray:
    return np.concatenate([getattr(batch, name) for batch in batches])
