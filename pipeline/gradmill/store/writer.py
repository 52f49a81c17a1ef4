"""Writes one part on a thread of its own, while the next rows are computed."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import numpy as np
import pyarrow as pa

from gradmill.store.folder import Folder
from gradmill.store.manifest import FORMAT_VERSION
from gradmill.store.mean import RowSum, save_part_mean
from gradmill.store.parquet.file import ParquetFile
from gradmill.store.parts import NOTE_KEY, Part
from gradmill.store.rows import OutputRows


@dataclass(frozen=True)
class PartFormat:
    schema: pa.Schema
    width: int
    dtype: str
    compression: str = "none"
    with_mean: bool = False


class PartWriter:
    """The part appears at `commit`. Leaving the `with` block before that leaves nothing behind."""

    def __init__(self, folder: Folder, name: str, key: str, form: PartFormat) -> None:
        self.seconds = 0.0  # the time that the writer thread has spent
        self._folder, self._name, self._key, self._form = folder, name, key, form
        self._statuses: Counter[str] = Counter()
        self._sum = RowSum(form.width) if form.with_mean and form.width else None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="gradmill-writer")
        self._draft = ExitStack()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._sink: BinaryIO = self._draft.enter_context(self._folder.create(self._name))
        self._file = ParquetFile(self._sink, self._form.schema, self._form.compression)
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
        with suppress(Exception):  # closing a draft on a full disk fails too, and must not hide the first error
            self._draft.__exit__(_Abandoned, _Abandoned(), None)

    @property
    def rows(self) -> int:
        """The rows that the writer thread has taken so far."""
        return self._statuses.total()

    def write(self, rows: OutputRows) -> Future[None]:
        """Queues the rows. Their arrays may be reused once the future is done."""
        if self._failure:
            raise self._failure
        return self._submit(self._write, rows)

    def commit(self, truncated: int = 0, check: Callable[[], None] = lambda: None) -> Part:
        """Puts the part in place, unless `check`, which runs just before, raises."""
        return self._submit(self._commit, truncated, check).result()

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if threading.main_thread().is_alive():
            return self._thread.submit(self._timed, work, *arguments)
        # Python is exiting: the thread has done what was queued, and takes no more.
        done: Future[Any] = Future()
        done.set_result(self._timed(work, *arguments))
        return done

    def _timed(self, work: Callable[..., Any], *arguments: Any) -> Any:
        if self._failure:  # or a part with a hole in it could be committed
            raise self._failure
        started = time.perf_counter()
        try:
            return work(*arguments)
        except BaseException as error:
            self._failure = self._folder.explain("write to", error) if isinstance(error, OSError) else error
            raise self._failure from None
        finally:
            self.seconds += time.perf_counter() - started

    def _write(self, rows: OutputRows) -> None:
        self._statuses.update(map(str, rows.status))
        expected = (len(rows.status), self._form.width), np.dtype(self._form.dtype)
        if rows.gradient is not None and (rows.gradient.shape, rows.gradient.dtype) != expected:
            raise ValueError(f"expected gradients of {expected}, not {rows.gradient.shape, rows.gradient.dtype}")
        for table, gradient, valid in rows.groups(self._form.schema):
            start = self._file.size
            self._file.write_group(table, gradient, valid)
            if self._sum and gradient is not None:
                self._sum.add(gradient if valid.all() else gradient[valid])
            if self._folder.is_local and hasattr(os, "posix_fadvise"):
                # Starts the write to disk now, so that the sync at the end has little to wait for.
                os.posix_fadvise(self._sink.fileno(), start, 0, os.POSIX_FADV_DONTNEED)

    def _commit(self, truncated: int, check: Callable[[], None]) -> Part:
        rows, statuses = self.rows, dict(sorted(self._statuses.items()))
        note = {"format_version": FORMAT_VERSION, "key": self._key, "rows": rows, "statuses": statuses}
        checksum = self._file.finish(NOTE_KEY, json.dumps(note | {"truncated": truncated}).encode())
        part = Part(self._name, rows, self._file.size, checksum, statuses, truncated)
        check()
        if self._sum:
            save_part_mean(self._folder, part, self._sum.total, self._form.dtype)
        self._draft.close()
        return part


class _Abandoned(Exception):
    pass
