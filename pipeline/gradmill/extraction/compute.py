"""A window of input rows becomes a block of output rows, in input order. A sample that raises gets a status."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gradmill.data.rows import InputRows
from gradmill.engine.engine import Engine
from gradmill.engine.layout import Layout
from gradmill.engine.reduce.reducer import reducer_for
from gradmill.engine.results import Result
from gradmill.errors import GradmillError, SampleTooLarge, is_resource_error
from gradmill.extraction.faults import is_device_fault, suspecting
from gradmill.extraction.setup import Setup
from gradmill.spec import SUMMARIES
from gradmill.stages.worker import Worker
from gradmill.status import Status
from gradmill.store.rows import OutputRows
from gradmill.targets import explain
from gradmill.tasks.batching.batch import TARGET
from gradmill.tasks.summaries import summary_of
from gradmill.tasks.task import Encoded
from gradmill.uris import redact


class RowMaker:
    """`memory` limits what a chunk may use, in bytes."""

    def __init__(self, setup: Setup, worker: Worker, memory: int | None = None) -> None:
        output, spec = setup.config.output, replace(setup.config.gradient.spec, names=setup.names)
        self.faults = setup.faults
        self.source, self.task = setup.task_on(worker)
        self.needs_audit = False  # set it, and the next batch with a good row is audited
        self.seconds = 0.0  # that the engine has spent
        self._worker, self._extra, self._dtype = worker, list(output.extra), output.dtype
        self._scratch = torch.empty(0)
        model = self.task.model
        reducer = reducer_for(Layout.select(model, spec.params, spec.exclude, spec.last), spec)
        dtype = getattr(torch, self._dtype)
        # A summary passes through the engine in front of the model's output, so it follows its row wherever that goes.
        self._summary = next((name for name in self._extra if name in SUMMARIES), None)
        extra = list(dict.fromkeys("output" if name in SUMMARIES else name for name in self._extra))
        self.engine = Engine(model, self._loss, reducer=reducer, extra=extra, dtype=dtype, memory=memory)

    def buffer(self, rows: int) -> torch.Tensor:
        """Room for gradients. A GPU copies into pinned memory without waiting."""
        pinned = any(parameter.is_cuda for parameter in self.task.model.parameters())
        return torch.empty(rows, self.engine.width, dtype=getattr(torch, self._dtype), pin_memory=pinned)

    def __call__(self, window: InputRows, buffer: torch.Tensor, encoded: Encoded | None = None) -> OutputRows:
        """`encoded` is `task.encode(window)`, if that was done ahead."""
        count = len(window)
        loss, norm = np.zeros((2, count), self._dtype)
        gradient = buffer[:count].numpy() if self.engine.width else None
        extra: dict[str, list[np.ndarray | None]] = {name: [None] * count for name in self._extra}
        for indices, batch in self._batches(window, encoded):
            started = time.perf_counter()
            with suspecting(window, indices, self._worker.devices):
                for rows, result in self._isolated(window, indices, batch, buffer):
                    loss[rows], norm[rows] = result.loss.numpy(force=True), result.norm.numpy(force=True)
                    for name, cells in extra.items():
                        for row, cell in zip(rows, _on_host(self._cells(result, name))):
                            cells[row] = cell
                    for at in (at for at, status in enumerate(result.status) if status != Status.OK):
                        window.reject(rows[at], Status(result.status[at]), result.error[at] or "")
            self.seconds += time.perf_counter() - started
            self._worker.progress(len(indices))
            count -= len(indices)
        self._worker.progress(count)
        status: list[str] = [Status.OK.value] * len(window)
        error: list[str | None] = [None] * len(window)
        for row, (code, message) in window.problems.items():
            status[row], error[row] = str(code), redact(message).encode(errors="backslashreplace").decode()
        return OutputRows({"sample_id": window.ids, **window.kept}, loss, norm, gradient, status, error, extra)

    def _batches(self, window: InputRows, encoded: Encoded | None) -> Iterator[tuple[list[int], Any]]:
        """The task's batches, but with each suspect of a fault on the device alone."""
        spans = self.faults.cut(window)
        for span in spans:
            part = window if len(spans) == 1 else window[span.start : span.stop]
            with suspecting(part, part.usable(), self._worker.devices):  # a task tries its first rows on the model
                for indices, batch in self.task.batches(part, encoded if len(spans) == 1 else None):
                    yield [span.start + row for row in indices], batch
            if part is not window:
                window.problems |= {span.start + row: problem for row, problem in part.problems.items()}
                window.truncated += part.truncated if encoded is None else 0

    def _loss(self, model: torch.nn.Module, batch: Any) -> Any:
        self._worker.progress(0)  # each chunk shows that the worker is alive, however long its batch takes
        losses = self.task.loss(model, batch)
        if self._summary is not None:
            columns = [summary_of(self._summary, losses, batch.get(TARGET))]
            if "output" in self._extra and losses.output is not None:
                columns.append(losses.output.detach().reshape(len(columns[0]), -1).to(columns[0].device))
            losses.output = torch.cat(columns, dim=1)
        return losses

    def _cells(self, result: Result, name: str) -> list[torch.Tensor | None]:
        if self._summary is None or name not in (self._summary, "output"):
            return result.extra[name]
        width = SUMMARIES[self._summary]
        span = slice(width) if name == self._summary else slice(width, None)
        return [None if cell is None else cell[span] for cell in result.extra["output"]]

    def _isolated(
        self, window: InputRows, rows: list[int], batch: Any, buffer: torch.Tensor
    ) -> list[tuple[list[int], Result]]:
        """Halves a batch that raises, down to the samples that do."""
        outcome = self._attempt(window, rows, batch, buffer)
        if isinstance(outcome, Result):
            return [(rows, outcome)]
        if len(rows) == 1:
            window.reject(rows[0], Status.ERROR, outcome)
            return []
        results = []
        for half in (range(len(rows) // 2), range(len(rows) // 2, len(rows))):
            results += self._isolated(window, rows[half.start : half.stop], batch.select_rows(list(half)), buffer)
        return results

    def _attempt(self, window: InputRows, rows: list[int], batch: Any, buffer: torch.Tensor) -> Result | str:
        """The result, with its gradients in their rows of the buffer; or what was raised, in words."""
        in_place = rows == list(range(rows[0], rows[0] + len(rows)))
        if not in_place and len(self._scratch) < len(rows):
            self._scratch = torch.empty(0)  # freed first
            self._scratch = self.buffer(len(rows))
        out = buffer[rows[0] : rows[0] + len(rows)] if in_place else self._scratch[: len(rows)]
        try:
            result = self.engine(batch, out=out if self.engine.width else None)
        except SampleTooLarge as error:
            sample = window.ids[rows[error.row]].as_py()
            raise SampleTooLarge(f"The sample with the id {sample!r} is too large. {error}") from None
        except Exception as error:
            # After a fault on the device every sample would raise, though at most one is to blame.
            if isinstance(error, GradmillError) or is_resource_error(error):
                raise
            if is_device_fault(error, self._worker.devices):
                raise
            return explain(error)
        if self.needs_audit and Status.OK in result.status:
            self.engine.audit(batch, result)
            self.needs_audit = False
        if not in_place:
            buffer[rows] = out
        return result


def _on_host(cells: list[torch.Tensor | None]) -> list[np.ndarray | None]:
    """In one copy, since each copy from a device waits for it."""
    present = [cell for cell in cells if cell is not None]
    if present and not present[0].is_cpu:
        flat = torch.cat([cell.flatten() for cell in present]).cpu().split([cell.numel() for cell in present])
        present = [values.view(cell.shape) for values, cell in zip(flat, present)]
    arrays = (cell.numpy(force=True) for cell in present)
    return [None if cell is None else next(arrays) for cell in cells]
