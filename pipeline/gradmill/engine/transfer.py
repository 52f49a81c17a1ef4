"""Brings a chunk's gradients to a buffer that the reducer cannot write to directly."""

import torch
from torch import Tensor


class Transfer:
    """From a GPU, rows leave on a stream of their own while the next chunk computes."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None
        self._in_flight: list[tuple[torch.cuda.Event, Tensor]] = []

    def send(self, rows: Tensor, target: Tensor) -> None:
        if not (rows.is_cuda and target.is_cpu):
            target.copy_(rows)
            return
        rows = rows.to(target.dtype)
        self.wait()  # so that at most two chunks of rows are on the device
        self._stream = self._stream or torch.cuda.Stream(rows.device)
        self._stream.wait_stream(torch.cuda.current_stream(rows.device))
        with torch.cuda.stream(self._stream):
            target.copy_(rows, non_blocking=True)
        self._in_flight.append((self._stream.record_event(), rows))

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop()[0].synchronize()
