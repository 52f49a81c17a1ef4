"""A run that grows as a training loop goes: rows in, parts with a `step` column out.

Rows stay in memory until their part is in place, and a part holds whole steps. So whatever fails, and whenever the
process is killed, the folder holds the steps up to some point with no gap.
"""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa

from gradmill.errors import Refusal, RunFailed
from gradmill.schemas import decode_schema
from gradmill.spec import GradientSpec
from gradmill.store.folder import DiskFull, Folder
from gradmill.store.ledger import Ledger
from gradmill.store.lock import Lock
from gradmill.store.manifest import part_key
from gradmill.store.parts import Part, part_name, position_of
from gradmill.store.recordings import new_manifest, set_id_type, start_in
from gradmill.store.rows import GROUP_BYTES, GROUP_ROWS
from gradmill.store.steps import Ids, StepRows, checked_ids, joined
from gradmill.store.writer import PartFormat, PartWriter
from gradmill.uris import Location

log = logging.getLogger(__name__)
_PART_BYTES = 128 << 20
_MOST_HELD_BYTES = 1 << 30  # of rows that wait for a disk to work again
_RETRY_SECONDS = 1.0


class Appender:
    """Holds the folder until `close`. A thread finishes a part once its first row is `flush_seconds` old.

    `layout` is an engine's. With `resume`, rows are added to the recording already there: `next_step` is the step after
    its last, `rows` counts its rows too, and `names` are what it calls the parameters.
    """

    def __init__(
        self,
        path: Location,
        layout: Iterable[Any],
        spec: GradientSpec,
        dtype: str = "float32",
        *,
        overwrite: bool = False,
        resume: bool = False,
        flush_seconds: float = 30.0,
    ) -> None:
        new = new_manifest(layout, spec, dtype)
        self._folder = Folder(path)
        with ExitStack() as held:
            self._lock = held.enter_context(Lock(self._folder))
            self._manifest, obsolete, self.next_step = start_in(path, new, overwrite, resume)
            self._ledger = Ledger(self._folder, self._manifest, self._lock)
            self._ledger.begin(obsolete)
            self._held = held.pop_all()
        self.rows = self._manifest.rows
        self.names = tuple(entry.name for entry in self._manifest.layout)
        self._next_part = 1 + max(((position_of(name) or (0,))[0] for name in self._manifest.parts), default=-1)
        self._text_ids = pa.types.is_string(decode_schema(self._manifest.schema)[0].type) if self.rows else None
        self._row_bytes = new.width * np.dtype(dtype).itemsize + 32
        self._flush_seconds = flush_seconds
        self._process = os.getpid()

        self._waiting: list[StepRows] = []  # every step that is in no finished part
        self._waiting_bytes = 0
        self._failed = False  # whether the latest flush failed
        self._first_lost_step: int | None = None
        self._closed = False
        self._changed = threading.Condition()  # guards `_waiting`, and wakes the timer
        self._flushing = threading.Lock()
        self._timer = threading.Thread(target=self._flush_when_due, name="gradmill-recorder", daemon=True)
        self._timer.start()
        atexit.register(self._close_at_exit)

    def check(self, ids: Ids, count: int) -> None:
        """Raises the Refusal that `append` would, so that a caller can ask before it does a step's work."""
        self._checked(ids, count)

    def append(
        self,
        step: int,
        ids: Ids,
        loss: np.ndarray,
        norm: np.ndarray,
        gradient: np.ndarray | None,
        status: Sequence[str] | None = None,
        error: Sequence[str | None] | None = None,
        await_arrays: Callable[[], None] | None = None,
    ) -> None:
        """Takes one step's rows. An error of the storage is raised only after that, and a later flush writes them.

        The arrays are copied, so the caller may reuse them. With `await_arrays` they are kept instead, and not read
        before that function returns, so a device may still be filling them.
        """
        ids = self._checked(ids, len(loss))
        self.next_step = step + 1
        self.rows += len(ids)
        if self._failed and self._waiting_bytes > _MOST_HELD_BYTES and self._first_lost_step is None:
            self._first_lost_step = step
        self._require_nothing_lost()
        if not len(ids):
            return
        self._text_ids = isinstance(ids[0], str)
        rows = StepRows(step, ids, loss, norm, gradient, status, error, await_arrays)
        if await_arrays is None:
            rows = rows.copy()
        with self._changed:
            self._waiting.append(rows)
            self._waiting_bytes += len(ids) * self._row_bytes
            if len(self._waiting) == 1 or self._waiting_bytes >= _PART_BYTES:
                self._changed.notify()
        # A loop that outruns the disk waits here, and so does one whose disk failed the timer.
        if self._failed or self._flush_seconds <= 0 or self._waiting_bytes >= 2 * _PART_BYTES:
            self.flush()

    def flush(self) -> None:
        """Finishes a part with all the rows so far. From then on no crash can lose them."""
        with self._flushing:
            if not (steps := self._waiting.copy()):
                return
            try:
                part = self._write_part(steps)
            except Exception as error:
                self._failed = True
                if isinstance(error, DiskFull):
                    raise self._no_room() from None
                raise
            with self._changed:
                self._manifest.parts[part.name] = part
                self._next_part += 1
                del self._waiting[: len(steps)]
                self._waiting_bytes -= part.rows * self._row_bytes
                self._failed = False
            self._ledger.save_if_due()

    def close(self, finished: bool = True) -> None:
        """Flushes and frees the folder. A recording that was cut short or lost a row gets no `_SUCCESS`."""
        if self._closed:
            return
        with self._changed:
            self._closed = True
            self._changed.notify()
        atexit.unregister(self._close_at_exit)
        with self._held:
            try:
                self._timer.join()
                self.flush()
            finally:
                self._waiting.clear()  # nothing may be written once the folder is free
            if finished and self._first_lost_step is None:
                self._ledger.finish()
            else:
                self._ledger.save()
        if finished:
            self._require_nothing_lost()

    def _close_at_exit(self) -> None:
        if os.getpid() == self._process:  # a forked child inherits this handler
            self.close(finished=False)

    def _flush_when_due(self) -> None:
        earliest = 0.0
        while True:
            with self._changed:
                while not self._closed and (left := max(self._due(), earliest) - time.monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                if self._closed:
                    return
            failed_before = self._failed
            try:
                self.flush()
            except Exception as error:
                earliest = time.monotonic() + _RETRY_SECONDS
                if not failed_before:
                    log.warning("%s", error)

    def _due(self) -> float:
        if not self._waiting:
            return float("inf")
        if self._waiting_bytes >= _PART_BYTES:
            return 0.0
        return self._waiting[0].time + self._flush_seconds

    def _write_part(self, steps: Sequence[StepRows]) -> Part:
        manifest = self._manifest
        if not manifest.parts:  # a reader takes the ids' type from the manifest
            set_id_type(manifest, pa.string() if self._text_ids else pa.int64())
            self._ledger.save()
        form = PartFormat(decode_schema(manifest.schema), manifest.width, manifest.dtype)
        group_rows = max(1, min(GROUP_BYTES // self._row_bytes, GROUP_ROWS))
        with PartWriter(self._folder, part_name((self._next_part,)), part_key(manifest.identity, None), form) as writer:
            for rows in joined(steps, group_rows, manifest.dtype):
                writer.write(rows).result()
            part = writer.commit(check=self._lock.check)
        manifest.seconds["write"] += writer.seconds
        return part

    def _checked(self, ids: Ids, count: int) -> Ids:
        if self._closed:
            raise Refusal(f"The recording in {self._folder} is closed. Open it again with resume=True to add rows.")
        return checked_ids(ids, count, self._text_ids)

    def _no_room(self) -> DiskFull:
        if self._closed:
            fate = "are lost. The earlier ones are intact: free some space, and go on with resume=True"
        else:
            fate = "are kept in memory. Free some space, and the next flush writes them"
        return DiskFull(
            f"No room is left to write to {self._folder}. The rows from step {self._waiting[0].step} on {fate}."
        )

    def _require_nothing_lost(self) -> None:
        if self._first_lost_step is not None:
            raise RunFailed(
                f"{self._folder} could not be written for so long that no more rows fit in memory, so the recording "
                f"ends before step {self._first_lost_step}. Free some space, close it, and go on with resume=True."
            )
