"""Puts a batch's result together from its chunks, in whatever order they come."""

import gc
from collections.abc import Sequence

import torch
from torch import Tensor

from gradmill.engine.chunk import Chunk
from gradmill.engine.devices import release_cached_memory
from gradmill.engine.reduce.reducer import Reducer
from gradmill.engine.results import Result
from gradmill.engine.transfer import Transfer
from gradmill.errors import Refusal
from gradmill.status import Status


class Assembly:
    def __init__(
        self, reducer: Reducer, count: int, extra: Sequence[str], dtype: torch.dtype | None, out: Tensor | None
    ) -> None:
        self.count = count
        self.failed_alone: set[int] = set()
        self._layout = layout = reducer.layout
        self._dtype = dtype or layout.dtype
        if out is not None and (out.shape != (count, reducer.width) or out.dtype not in (torch.float32, torch.float64)):
            raise Refusal(
                f"`out` must be a float32 or float64 tensor of the shape {[count, reducer.width]}, "
                f"not {out.dtype} of the shape {list(out.shape)}. A batch is one argument: `engine((x, y))`."
            )
        if out is None and reducer.width:
            out = torch.empty(count, reducer.width, dtype=self._dtype, device=layout.device)
        self._gradient = out if reducer.width else None
        self._direct = out is not None and (out.dtype, out.device, out.stride(1)) == (layout.dtype, layout.device, 1)
        self._transfer = Transfer()
        self._loss = torch.empty(count, dtype=self._dtype, device=layout.device)
        self._norms = torch.empty(count, len(layout), dtype=torch.float64, device=layout.device)
        self._status: list[str] = [Status.OK.value] * count
        self._error: list[str | None] = [None] * count
        self._extra: dict[str, list[Tensor | None]] = {name: [None] * count for name in extra}

    def place(self, rows: Sequence[int]) -> Tensor | None:
        """Where a reducer can write these rows, if it can write them in place."""
        if self._gradient is not None and self._direct and isinstance(rows, range):
            return self._gradient[rows.start : rows.stop]
        return None

    def staged_bytes(self, count: int) -> int:
        if self._gradient is None or self._direct:
            return 0
        return 2 * count * self._gradient.shape[1] * self._layout.dtype.itemsize

    def store(self, rows: Sequence[int], chunk: Chunk) -> None:
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else list(rows)
        self._loss[index], self._norms[index] = chunk.loss.to(self._loss), chunk.param_norms
        if self._gradient is not None and chunk.gradient is not None:
            if not isinstance(rows, range):
                self._transfer.wait()
                self._gradient[index] = chunk.gradient.to(self._gradient)
            elif not self._direct:
                self._transfer.send(chunk.gradient, self._gradient[index])
        for name, column in self._extra.items():
            for row, values in zip(rows, chunk.param_norms if name == "param_norms" else chunk.extra[name]):
                column[row] = values.to(self._dtype)

    def reject(self, rows: Sequence[int], status: Status, error: str) -> None:
        self._transfer.wait()
        for row in rows:
            self._status[row], self._error[row] = status.value, error
            for column in self._extra.values():
                column[row] = None
            for numbers in (self._loss, self._norms, self._gradient):
                if numbers is not None:
                    numbers[row] = torch.nan

    def release_memory(self) -> None:
        self._transfer.wait()
        gc.collect()
        release_cached_memory(self._layout.device)

    def result(self) -> Result:
        self._transfer.wait()
        norm = torch.linalg.vector_norm(self._norms, dim=1).to(self._dtype)
        return Result(self._loss, norm, self._gradient, self._status, self._error, self._extra, self._norms)
