"""A run that grows as a training loop goes: rows in, parts with a `step` column out."""

import atexit
import secrets
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa

from gradmill.errors import Refusal
from gradmill.schemas import decode_schema, encode_schema
from gradmill.spec import GradientSpec
from gradmill.store.config import OutputConfig
from gradmill.store.folder import Folder
from gradmill.store.ledger import Ledger, OtherFiles
from gradmill.store.lock import Lock
from gradmill.store.manifest import Manifest, Parameter, part_key
from gradmill.store.parts import part_name, position_of
from gradmill.store.reader import Run
from gradmill.store.rows import GROUP_BYTES, GROUP_ROWS, OutputRows, make_schema
from gradmill.store.writer import PartFormat, PartWriter
from gradmill.uris import Location

_PART_BYTES = 512 << 20


class Appender:
    """Holds the folder until `close`. A part is finished at each `flush`, and at least every `flush_seconds`.

    `layout` is an engine's. With `resume`, rows are added to the recording already there, and
    `next_step` is the step after its last.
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
        OutputConfig(dtype=dtype).validate()
        entries = [Parameter.of(entry) for entry in layout]
        width = spec.width(sum(entry.size for entry in entries))
        manifest = Manifest(
            "recording", spec.form.name, width, dtype, entries, spec.sketch.to_json() if spec.sketch else None
        )
        manifest.fingerprints["recording"] = secrets.token_hex(16)
        manifest.schema = _schema_text(manifest, pa.int64())
        self.next_step = 0
        self._folder = Folder(path)
        self._flush_seconds = flush_seconds
        with ExitStack() as held:
            lock = held.enter_context(Lock(self._folder))
            self._manifest, obsolete = self._settle(path, manifest, overwrite, resume)
            self._ledger = Ledger(self._folder, self._manifest, lock)
            self._ledger.begin(obsolete)
            self._held: ExitStack | None = held.pop_all()
        self._check_lock = lock.check
        self._next_part = 1 + max(((position_of(name) or (0,))[0] for name in self._manifest.parts), default=-1)
        self._text_ids = pa.types.is_string(decode_schema(self._manifest.schema)[0].type) if self.next_step else None
        self._row_bytes = width * np.dtype(dtype).itemsize + 32
        self._capacity = max(1, min(GROUP_BYTES // self._row_bytes, GROUP_ROWS))
        self._blocks = [_Block(self._capacity, width, dtype) for _ in range(2)]  # one fills while the other is written
        self._part = ExitStack()
        self._writer: PartWriter | None = None
        self._unflushed = 0
        self._flushed_at = time.monotonic()
        atexit.register(self.close, finished=False)

    def append(
        self,
        step: int,
        ids: Sequence[int] | Sequence[str] | np.ndarray,
        loss: np.ndarray,
        norm: np.ndarray,
        gradient: np.ndarray | None,
        status: Sequence[str],
        error: Sequence[str | None],
    ) -> None:
        """Copies one step's rows, so the caller may reuse its arrays at once."""
        if self._held is None:
            raise Refusal(f"The recording in {self._folder} is closed. Open it again with resume=True to add rows.")
        checked = self._checked_ids(ids, len(loss))
        start = 0
        while start < len(checked):
            block = self._blocks[0]
            rows = slice(start, min(len(checked), start + self._capacity - len(block.ids)))
            block.add(step, checked[rows], loss[rows], norm[rows], None if gradient is None else gradient[rows])
            block.status += status[rows]
            block.error += error[rows]
            if len(block.ids) == self._capacity:
                self._send()
            start = rows.stop
        self.next_step = step + 1
        self._unflushed += len(checked) * self._row_bytes
        if self._unflushed >= _PART_BYTES or time.monotonic() - self._flushed_at >= self._flush_seconds:
            self.flush()

    def flush(self) -> None:
        """Finishes a part with all the rows so far. From then on no crash can lose them."""
        self._send()
        if self._writer:
            writer, self._writer = self._writer, None
            with self._part:
                part = writer.commit(check=self._check_lock)
            self._manifest.seconds["write"] += writer.seconds
            self._next_part += 1
            self._ledger.add(part)
        self._unflushed, self._flushed_at = 0, time.monotonic()

    def close(self, finished: bool = True) -> None:
        """Flushes and frees the folder. A recording that was cut short gets no `_SUCCESS`."""
        if self._held is None:
            return
        held, self._held = self._held, None
        atexit.unregister(self.close)
        with held, self._part:
            self.flush()
            if finished:
                self._ledger.finish()
            else:
                self._ledger.save()

    def _settle(self, path: Location, new: Manifest, overwrite: bool, resume: bool) -> tuple[Manifest, list[str]]:
        """The manifest to go on with, and the parts to delete first."""
        stored = Manifest.load(self._folder)
        survey = OtherFiles.of(self._folder, self._folder.entries(), stored)
        survey.check_foreign(self._folder, stored is not None)
        existing = [*(stored.parts if stored else ()), *(stored.pending if stored else ()), *survey.own]
        if overwrite or not existing:
            return new, existing
        if not resume or stored is None or stored.kind != "recording":
            raise Refusal(
                f"{self._folder} already holds a run. Give another path, or pass overwrite=True to replace it, "
                "or resume=True to add to a recording."
            )
        keys = ("form", "dtype", "sketch", "layout")
        if differing := [key for key in keys if getattr(stored, key) != getattr(new, key)]:
            raise Refusal(
                f"The recording in {self._folder} has another {' and '.join(differing)}, so it cannot be resumed. "
                "Give another path, or pass overwrite=True."
            )
        run = Run(path)
        self.next_step = 1 + max((int(batch["step"].to_numpy().max()) for batch in run.batches(["step"])), default=-1)
        return run.manifest, []

    def _checked_ids(self, ids: Sequence[int] | Sequence[str] | np.ndarray, count: int) -> list[Any]:
        values = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        if len(values) != count:
            raise Refusal(f"There are {len(values)} ids for {count} losses. Give one id for each sample.")
        if self._text_ids is None and values:
            self._text_ids = isinstance(values[0], str)
            self._manifest.schema = _schema_text(self._manifest, pa.string() if self._text_ids else pa.int64())
            self._ledger.save()
        plain = isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind == "i" and not self._text_ids
        for value in () if plain else values:
            if not (isinstance(value, str) if self._text_ids else _is_int64(value)):
                raise Refusal(f"The ids of a recording are all 64-bit integers or all strings, unlike {value!r}.")
        return values

    def _send(self) -> None:
        block = self._blocks[0]
        if not block.ids:
            return
        if self._writer is None:
            manifest = self._manifest
            form = PartFormat(decode_schema(manifest.schema), manifest.width, manifest.dtype)
            writer = PartWriter(self._folder, part_name((self._next_part,)), part_key(manifest.identity, None), form)
            self._writer = self._part.enter_context(writer)
        block.written = self._writer.write(block.take())
        self._blocks.reverse()
        if written := self._blocks[0].written:
            written.result()


def _is_int64(value: Any) -> bool:
    return isinstance(value, int | np.integer) and -(2**63) <= int(value) < 2**63


def _schema_text(manifest: Manifest, id_type: pa.DataType) -> str:
    return encode_schema(make_schema(id_type, manifest.dtype, manifest.form, copied=[pa.field("step", pa.int64())]))


class _Block:
    """The rows of one row group, gathered over several steps."""

    def __init__(self, capacity: int, width: int, dtype: str) -> None:
        self.written: Future[None] | None = None
        self.ids: list[Any] = []
        self.status: list[str] = []
        self.error: list[str | None] = []
        self._step = np.empty(capacity, np.int64)
        self._loss, self._norm = np.empty((2, capacity), dtype)
        self._gradient = np.empty((capacity, width), dtype) if width else None

    def add(self, step: int, ids: list[Any], loss: np.ndarray, norm: np.ndarray, gradient: np.ndarray | None) -> None:
        rows = slice(len(self.ids), len(self.ids) + len(ids))
        self._step[rows], self._loss[rows], self._norm[rows] = step, loss, norm
        if self._gradient is not None:
            self._gradient[rows] = gradient
        self.ids += ids

    def take(self) -> OutputRows:
        count = len(self.ids)
        columns = {"sample_id": pa.array(self.ids), "step": pa.array(self._step[:count])}
        gradient = None if self._gradient is None else self._gradient[:count]
        rows = OutputRows(columns, self._loss[:count], self._norm[:count], gradient, self.status, self.error)
        self.ids, self.status, self.error = [], [], []
        return rows
