"""Samples in files: tables of any format, or images in class folders."""

import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSystem

from gradmill import uris
from gradmill.data.columns.names import match
from gradmill.data.config import DataConfig, Needs
from gradmill.data.facts import Facts
from gradmill.data.files import DataFile, Listing, compression_of, fingerprints, format_of, list_files, locate_folder
from gradmill.data.formats.csv_table import CsvTable
from gradmill.data.formats.tables import ArrowTable, NpyTable, NpzTable, ParquetTable, Table, companions
from gradmill.data.formats.text_tables import JsonTable, TextTable
from gradmill.data.rows import InputRows
from gradmill.data.shards import Shard, Span, ranges
from gradmill.data.source import Source
from gradmill.errors import GradmillError, Refusal, RunFailed

TABLES: dict[str, type[Table]] = {
    "parquet": ParquetTable,
    "arrow": ArrowTable,
    "csv": CsvTable,
    "tsv": CsvTable,
    "jsonl": JsonTable,
    "text": TextTable,
    "npy": NpyTable,
    "npz": NpzTable,
}
_IMAGE_COLUMNS = ["image", "label"]


@dataclass
class _Cursor:
    """Where the last shard ended. The next is often further on, and a compressed file cannot be entered midway."""

    key: tuple[Any, ...]
    row: int
    blocks: Iterator[InputRows]
    held: InputRows | None = None


class FileSource(Source):
    def __init__(self, config: DataConfig, needs: Needs, facts: Facts | None) -> None:
        super().__init__(config, needs, facts)
        self._tables: dict[str, Table] = {}
        self._cursor: _Cursor | None = None
        self._verified: set[tuple[str, str, int]] = set()

    @cached_property
    def _listing(self) -> Listing:
        return list_files(str(self.config.path), self.config.format)

    @cached_property
    def _folder(self) -> tuple[FileSystem, str]:
        return locate_folder(str(self.config.path))[:2]

    @property
    def layout(self) -> str:
        if self._facts:
            return self._facts.layout
        return "images" if self._listing.images else "single" if self._listing.single else "tables"

    def _fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        files = self._listing.files
        with self._reading(files[0].name):
            beside = [files[0].beside(name) for name in companions(self.config)]
            if not beside:
                return fingerprints(files, known)
            if not self._listing.single:
                raise Refusal(f"{beside[0].name} can be a column only if data.path is one .npy file.")
            parts = dict(zip([file.name for file in files + beside], known.get(files[0].name, "::").split("+")))
            return {files[0].name: "+".join(fingerprints(files + beside, parts).values())}

    def _headers(self) -> Iterator[tuple[str, list[str], str]]:
        if self.layout == "images":
            yield "The folder of images", _IMAGE_COLUMNS, "An image's label is the name of its folder."
            return
        for file in self._listing.files:
            with self._reading(file.name):
                if file.size and (table := self._table(file.name)).count:
                    yield file.name, table.names, table.hint

    def _plan(self, shard_rows: int, files: list[str]) -> Iterator[Shard]:
        marks = self.files()
        if self.layout == "images":
            for start, count in ranges(len(files), shard_rows):
                yield Shard(tuple(Span(name, marks[name], 0, 1) for name in files[start : start + count]))
            return
        for name in files:
            with self._reading(name):
                table = self._table(name)
                count = 0 if marks[name].startswith("0:") else table.count
            for start, size in ranges(count, shard_rows):
                yield Shard((Span(name, marks[name], start, size, table.entry(start)),), table.dialect)

    def _read(self, shard: Shard, columns: list[str]) -> Iterator[InputRows]:
        if self.layout == "images":
            yield self._image_rows(shard, columns)
            return
        span = shard.spans[0]
        with self._reading(span.file, planning=self._facts is None):
            cursor, self._cursor = self._cursor_for(shard, columns), None
            row, end = span.start, span.start + span.rows
            while row < end:
                block = cursor.held or next(cursor.blocks, None)
                if block is None:
                    raise RunFailed(f"{span.file} ends at row {cursor.row}, and had more when the run began.")
                stop = min(block.count, end - cursor.row)
                rows, cursor.held = block[min(row - cursor.row, stop) : stop], block[stop:]
                cursor.row += stop
                if rows.count:
                    rows.ids = self._numbered(span, row - span.start, rows.count)
                    row += rows.count
                    self._cursor = cursor if row == end else None
                    yield rows

    def _cursor_for(self, shard: Shard, columns: list[str]) -> _Cursor:
        span, cursor = shard.spans[0], self._cursor
        key = (span.file, span.fingerprint, columns)
        if cursor and cursor.key == key and cursor.row <= span.start:
            streamed = shard.dialect and (shard.dialect["encoding"] != "utf-8" or compression_of(span.file))
            if streamed or cursor.row >= span.entry[0]:
                return cursor
        file = DataFile(*self._folder, span.file).inspected()
        if (seen := (span.file, span.fingerprint, file.changed)) not in self._verified:
            if not file.matches(span.fingerprint):
                raise RunFailed(f"{span.file} changed while it was being read. Run again once it is complete.")
            self._verified.add(seen)
        table = self._tables.get(span.file) or self._open(span.file, shard.dialect)
        return _Cursor(key, span.entry[0], table.read(span.entry, match(columns, table.names, span.file)))

    def _image_rows(self, shard: Shard, columns: list[str]) -> InputRows:
        names = list(shard.files)
        own = posixpath.basename(self._folder[1])
        held: list[list[Any]] = [
            [DataFile(*self._folder, name) for name in names],
            [name.partition("/")[0] if "/" in name else own for name in names],
        ]
        found = match(columns, _IMAGE_COLUMNS, "The folder")
        return InputRows(len(names), {name: held[at] for name, at in found.items()}, ids=pa.array(names))

    def _spelled_numbers(self, columns: list[str]) -> list[str]:
        if self.layout == "images":
            return []
        table = self._table(next(self._headers())[0])
        numeric = set(table.spelled_numbers())
        return [name for name, at in match(columns, table.names, table.file.name).items() if at in numeric]

    def _table_file(self, shard: Shard) -> DataFile:
        return DataFile(*self._folder, shard.spans[0].file)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = self._open(name, None)
        return self._tables[name]

    def _open(self, name: str, dialect: dict[str, Any] | None) -> Table:
        kind = TABLES[str(format_of(name, self.config.format))]
        return kind(DataFile(*self._folder, name), self.config, self.needs, dialect)

    @contextmanager
    def _reading(self, name: str, planning: bool = True) -> Iterator[None]:
        """Names the file that cannot be read. On a worker that is a failure, and the shard is tried again."""
        try:
            yield
        except (GradmillError, MemoryError):
            raise
        except (OSError, ValueError, EOFError, pa.ArrowException, zipfile.BadZipFile, lzma.LZMAError, zlib.error) as e:
            message = uris.redact(f"Cannot read {name} as {format_of(name, self.config.format)}: {e}")
            raise (Refusal if planning else RunFailed)(message) from None
