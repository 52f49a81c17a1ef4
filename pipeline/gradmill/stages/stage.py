"""One pass of work, described without regard to where it runs."""

import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from gradmill.errors import DeviceFault, GradmillError, is_out_of_memory
from gradmill.stages.worker import Work, Worker
from gradmill.uris import redact


@dataclass
class Failure:
    """Why an attempt failed, as plain data, since an exception's class may not survive the way to the driver."""

    summary: str
    trace: str = ""
    error: GradmillError | None = None
    out_of_memory: bool = False
    died: bool = False  # the worker's process is gone
    is_device_error: bool = False

    @property
    def spoils_worker(self) -> bool:
        return self.out_of_memory or self.is_device_error

    @classmethod
    def of(cls, error: BaseException) -> Self:
        trace = redact("".join(traceback.format_exception(error)))
        ours = error if isinstance(error, GradmillError) else None
        if is_out_of_memory(error) and not ours:
            return cls(redact(f"out of memory, see cluster.worker_memory ({error})"), trace, out_of_memory=True)
        torch = sys.modules.get("torch")
        on_device = isinstance(error, DeviceFault) or bool(torch and isinstance(error, torch.AcceleratorError))
        summary = str(error) if ours else f"{type(error).__name__}: {error}"
        return cls(redact(summary), trace, ours, is_device_error=on_device)


@dataclass
class Stage:
    """Items, the work on one item, and what becomes of each result.

    `prepare` runs once on each worker and returns the work. If that has a method `shrink`, it is called to halve the
    memory that the work uses. An item may be run twice, so what it writes must appear atomically, under a fixed name.
    Its `str` names it in messages, and its `rows`, if it has any, are what the progress bar counts.
    """

    prepare: Callable[[Worker], Work]
    items: Sequence[Any]  # only those that are still to do
    record: Callable[[Any, Any], object] = lambda item, result: None  # called on the driver, once for each item
    note_retry: Callable[[Any, Failure], object] = lambda item, failure: None
    learn: Callable[[DeviceFault], bool] | None = None  # whether a fault narrows the search for its sample
    title: str | None = None  # for the log; a stage without one shows no progress
    footprint: int = 0  # the least memory that a worker needs, in bytes; it limits the default number of workers
    is_brief: bool = False  # done sooner on the driver's CPU than a worker could start
