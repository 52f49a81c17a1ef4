"""Reads a run, whole or as a stream."""

import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gradmill.errors import Refusal, RunFailed, suggest
from gradmill.schemas import decode_schema
from gradmill.status import Status
from gradmill.store.folder import Folder
from gradmill.store.manifest import MANIFEST, SUCCESS, Manifest, Parameter
from gradmill.store.parquet import pages
from gradmill.store.parts import Part, checksum, note_of
from gradmill.uris import Location

if TYPE_CHECKING:
    import pandas as pd


def open_run(path: Location) -> "Run":
    """The run in a folder or at a URI. Warns if it is unfinished."""
    run = Run(path)
    if not run.finished:
        warnings.warn(f"{run.folder} is unfinished: it holds the {len(run):,} rows written so far.", stacklevel=2)
    return run


class Run:
    """The parts that the run had when it was opened, in input order."""

    def __init__(self, path: Location) -> None:
        self.folder = Folder(path)
        manifest = Manifest.load(self.folder)
        self.entries = self.folder.entries()
        self.folder.stamps = {name: (info.mtime_ns, None) for name, info in self.entries.items()}
        if manifest is None:
            runs = [name for name in sorted(self.entries)[:100] if self._holds_run(name)]
            hint = f"It has runs in {', '.join(runs)}." if runs else "Give the output.path of an extraction."
            raise Refusal(f"{self.folder} is not a run: it has no {MANIFEST}. {hint}")
        self.finished = manifest.finished and SUCCESS in self.entries
        if not self.finished:
            manifest.catch_up(self.folder, self.entries)
        self.manifest = manifest
        self.layout = manifest.layout
        self.parts = [part for _, part in sorted(manifest.parts.items())]
        self.schema = decode_schema(manifest.schema)

    def __len__(self) -> int:
        return self.manifest.rows

    def __repr__(self) -> str:
        state = "" if self.finished else ", unfinished"
        return (
            f"<Run {self.folder}: {len(self):,} rows, form {self.manifest.form}, width {self.manifest.width:,}{state}>"
        )

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """All rows, a row group of about 32 MB at a time."""
        schema = self._select(columns)
        for part in self.parts:
            with open_part(self.folder, part) as (_, file):
                for group in range(file.num_row_groups):
                    yield from file.read_row_group(group, schema.names).cast(schema).to_batches()

    def to_arrow(self, columns: Sequence[str] | None = None) -> pa.Table:
        return pa.Table.from_batches(self.batches(columns), self._select(columns))

    def to_pandas(self, columns: Sequence[str] | None = None) -> "pd.DataFrame":
        return self.to_arrow(columns).to_pandas()

    def gradients(self, param: str | None = None) -> np.ndarray:
        """An [N, width] array, or [N, *shape] for one parameter. A row whose status is not `ok` is NaN."""
        self._require_gradients()
        entry = None if param is None else self.parameter(param)
        span = slice(None) if entry is None else slice(entry.offset, entry.offset + entry.size)
        out = np.empty((len(self), self.manifest.width if entry is None else entry.size), self.manifest.dtype)
        start = 0
        for _, valid, matrix in self.gradient_rows(0, len(self)):
            rows = out[start : start + len(valid)]
            rows[valid] = matrix[:, span]
            rows[~valid] = np.nan
            start += len(valid)
        return out if entry is None else out.reshape(len(self), *entry.shape)

    def gradient_batches(self, columns: Sequence[str] = ("sample_id",)) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """The rows that are `ok`, a row group at a time: their columns, and their gradients as [n, width]."""
        names = self._select(columns).names
        for table, valid, matrix in self.gradient_rows(0, len(self), names):
            if len(matrix):
                yield table.filter(valid).select(names), matrix

    def rows(self, start: int, stop: int, columns: Sequence[str] | None = None) -> pa.Table:
        """Rows by their position in the run. Only the row groups that hold them are read."""
        schema = self._select(columns)
        tables = [schema.empty_table()]
        for part, span in self._spans(start, stop):
            with open_part(self.folder, part) as (_, file):
                tables += [
                    file.read_row_group(group, schema.names)[rows].cast(schema) for group, rows in _cut(file, span)
                ]
        return pa.concat_tables(tables)

    def gradient_rows(
        self, start: int, stop: int, columns: Sequence[str] = ()
    ) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
        """Rows by position, a row group at a time: their columns and `status`, which are `ok`, and those gradients."""
        self._require_gradients()
        for part, span in self._spans(start, stop):
            yield from part_gradients(self.folder, self.manifest, part, self._select(columns).names, span)

    def parameter(self, name: str) -> Parameter:
        """Where a parameter lies in a full gradient, by any of its names."""
        if not self.manifest.row_form.has_slices:
            raise Refusal(
                f"{self.folder} has the form {self.manifest.form}, in which no parameter has a slice of its own. "
                "Extract with gradient.form=full, or with output.extra=[param_norms] for each parameter's norm."
            )
        entries = {alias: entry for entry in self.layout for alias in (entry.name, *entry.aliases)}
        if name not in entries:
            raise Refusal(f"{self.folder} has no gradients of {name!r}. {suggest(name, entries)}")
        return entries[name]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((part.rows for part in self.parts), initial=0))

    def _spans(self, start: int, stop: int) -> Iterator[tuple[Part, range]]:
        first = bisect_right(self._starts, start) - 1
        for index in range(first, min(bisect_left(self._starts, stop), len(self.parts))):
            yield self.parts[index], range(start - self._starts[index], stop - self._starts[index])

    def _require_gradients(self) -> None:
        if not self.manifest.row_form.has_gradient:
            raise Refusal(
                f"{self.folder} holds norms alone, in the column grad_norm. For gradients, use the form full or sketch."
            )

    def _select(self, columns: Sequence[str] | None) -> pa.Schema:
        names = self.schema.names if columns is None else [columns] if isinstance(columns, str) else columns
        for name in names:
            if name not in self.schema.names:
                raise Refusal(f"{self.folder} has no column {name!r}. {suggest(name, self.schema.names)}")
        return pa.schema([self.schema.field(name) for name in dict.fromkeys(names)])

    def _holds_run(self, name: str) -> bool:
        return not self.entries[name].is_file and self.folder.exists(f"{name}/{MANIFEST}")


def part_gradients(
    folder: Folder, manifest: Manifest, part: Part, columns: Sequence[str], span: range
) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
    """As `Run.gradient_rows`, within one part. Each matrix is the caller's to keep or change."""
    with open_part(folder, part) as (raw, file):
        index = [file.schema.column(i).path for i in range(file.metadata.num_columns)].index("gradient.list.element")
        for group, rows in _cut(file, span):
            table = file.read_row_group(group, list(dict.fromkeys([*columns, "status"])), use_threads=False)
            valid = table["status"].to_numpy() == Status.OK.value
            matrix = np.empty((int(valid.sum()), manifest.width), manifest.dtype)
            chunk = file.metadata.row_group(group).column(index)
            if chunk.compression != "UNCOMPRESSED":
                values = file.read_row_group(group, ["gradient"])["gradient"].combine_chunks().flatten()
                matrix[:] = values.to_numpy().reshape(matrix.shape)
            elif folder.is_local:
                pages.decode(raw, chunk.data_page_offset, chunk.total_compressed_size, matrix)
            else:  # one request for all the pages
                raw.seek(chunk.data_page_offset)
                fetched = raw.read_buffer(chunk.total_compressed_size)
                pages.decode(pa.BufferReader(fetched), 0, fetched.size, matrix)
            yield table[rows], valid[rows], matrix[valid[: rows.start].sum() : valid[: rows.stop].sum()]


def first_good_rows(
    folder: Folder, manifest: Manifest, part: Part, count: int
) -> tuple[list[int], pa.Table, np.ndarray | None]:
    """A part's first rows that are `ok`: their places in it, their ids, losses and norms, and their gradients."""
    with open_part(folder, part) as (_, file):
        table = file.read(["sample_id", "loss", "grad_norm", "status"])
    places = np.flatnonzero(table["status"].to_numpy() == Status.OK.value)[:count].tolist()
    if not manifest.width:
        return places, table.take(places), None
    blocks = part_gradients(folder, manifest, part, (), range(places[0], places[-1] + 1))
    return places, table.take(places), np.concatenate([matrix for _, _, matrix in blocks])


def _cut(file: pq.ParquetFile, span: range) -> Iterator[tuple[int, slice]]:
    """The row groups that hold any of these rows, and where in each they are."""
    first = 0
    for group in range(file.num_row_groups):
        count = file.metadata.row_group(group).num_rows
        start, stop = max(span.start - first, 0), min(span.stop - first, count)
        if start < stop:
            yield group, slice(start, stop)
        first += count


def _check_not_replaced(folder: Folder, part: Part, file: pq.ParquetFile) -> None:
    """A part that an update has written again may have the same size. A copy has another time, and the same bytes."""
    changed = folder.filesystem.get_file_info(folder.path_of(part.name)).mtime_ns
    stamp = changed, (note_of(file.metadata) or {}).get("key")
    before = folder.stamps.setdefault(part.name, stamp)
    if before not in (stamp, (changed, None)) and checksum(folder, part.name)[1] != part.xxh3:
        raise ValueError("it was written again after this run was opened")
    folder.stamps[part.name] = stamp


@contextmanager
def open_part(folder: Folder, part: Part) -> Iterator[tuple[pa.NativeFile, pq.ParquetFile]]:
    try:
        with folder.open(part.name) as raw:
            if raw.size() != part.bytes:
                raise ValueError(f"it has {raw.size():,} bytes, not {part.bytes:,}")
            file = pq.ParquetFile(raw)
            _check_not_replaced(folder, part, file)
            yield raw, file
    except (FileNotFoundError, ValueError, LookupError) as error:
        raise RunFailed(
            f"{part.name} of {folder} is missing, damaged or was replaced ({error}). `gradmill verify` checks every "
            "part, and the extraction's own command writes a missing or truncated one again."
        ) from None
    except OSError as error:
        raise folder.explain(f"read {part.name} of", error) from None
