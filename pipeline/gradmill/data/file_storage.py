"""Samples in files: tables of any format, or images in class folders."""

import glob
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

from gradmill import uris
from gradmill.data.columns.images import ImageFile
from gradmill.data.columns.names import match, named
from gradmill.data.columns.numbers import is_number
from gradmill.data.columns.partitions import partition_keys
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.files import DataFile, compression_of, format_of
from gradmill.data.fingerprints import Fingerprinter, Watch, own_part
from gradmill.data.formats.csv_table import CsvTable
from gradmill.data.formats.decimals import Evidence, shared_mark
from gradmill.data.formats.tables import ArrowTable, NpyTable, NpzTable, ParquetTable, Table, companions
from gradmill.data.formats.text_tables import JsonTable, TextTable
from gradmill.data.listing import DataPaths
from gradmill.data.rows import InputRows
from gradmill.data.selection import Header
from gradmill.data.shards import Shard, Span, ranges
from gradmill.data.storage import Storage
from gradmill.data.stores import outages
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
_DAMAGE = (OSError, ValueError, EOFError, RecursionError, pa.ArrowException)
_DAMAGED_ARCHIVE = (zipfile.BadZipFile, lzma.LZMAError, zlib.error)


@dataclass
class _Cursor:
    """Where the last shard ended. The next is often further on, and a compressed file cannot be entered midway."""

    key: tuple[Any, ...]
    row: int
    blocks: Iterator[InputRows]
    held: InputRows | None = None


class FileStorage(Storage):
    def __init__(self, config: DataConfig, needs: Needs, layout: str | None) -> None:
        super().__init__(config, needs, layout)
        self._paths = DataPaths(config.path, config.format)
        self._tables: dict[str, Table] = {}
        self._cursor: _Cursor | None = None
        self._watch = Watch()

    @property
    def layout(self) -> str:
        if self._known_layout:
            return self._known_layout
        listing = self._paths.listing
        return "images" if listing.images else "single" if listing.single else "tables"

    def fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        listing, fingerprinter, marks = self._paths.listing, Fingerprinter(), {}
        if companions(self.config) and not listing.single:
            raise Refusal(f"{companions(self.config)[0]} can be a column only if data.path is one .npy file.")
        for file in listing.files:
            with self._reading(file.name):
                parts = [file, *map(file.beside, companions(self.config))]
                known_parts = dict(enumerate(known.get(file.name, "").split("+")))
                marks[file.name] = "+".join(fingerprinter(part, known_parts.get(at)) for at, part in enumerate(parts))
        return marks

    def headers(self) -> Iterator[Header]:
        if self.layout == "images":
            yield Header("The folder of images", _IMAGE_COLUMNS, "An image's label is the name of its folder.")
            return
        for table in self._filled_tables():
            with self._reading(table.file.name):
                names = [*table.names, *self._partition_columns(table)]
            yield Header(table.file.name, names, table.hint)

    def plan(self, shard_rows: int, fingerprints: Mapping[str, str]) -> Iterator[Shard]:
        if self.layout == "images":
            marks = list(fingerprints.items())
            for start, count in ranges(len(marks), shard_rows):
                yield Shard(tuple(Span(name, mark, 0, 1) for name, mark in marks[start : start + count]))
            return
        for name, mark in fingerprints.items():
            with self._reading(name):
                table = self._table(name)
                count = 0 if mark.startswith("0:") else table.count
                if count and isinstance(table, CsvTable):
                    table.form["decimal"] = self.config.decimal or self._decimal_of(table)
            for start, size in ranges(count, shard_rows):
                yield Shard((Span(name, mark, start, size, table.entry(start), table.dialect),))

    def read(self, shard: Shard, columns: list[str], planning: bool) -> Iterator[InputRows]:
        if self.layout == "images":
            yield self._image_rows(shard, columns)
            return
        span = shard.spans[0]
        with self._reading(span.file, planning):
            self._verify(span)
            cursor, self._cursor = self._cursor_for(span, columns), None
            row, end = span.start, span.start + span.rows
            while row < end:
                block = cursor.held or next(cursor.blocks, None)
                if block is None:
                    raise RunFailed(f"{span.file} ends at row {cursor.row}, and had more when the run began.")
                stop = min(block.count, end - cursor.row)
                rows, cursor.held = block[min(row - cursor.row, stop) : stop], block[stop:]
                cursor.row += stop
                if rows.count:
                    rows.ids = self.default_ids(span, row - span.start, rows.count)
                    row += rows.count
                    if row == end:
                        self._verify(span)
                        self._cursor = cursor
                    yield rows

    def table_file(self, shard: Shard) -> DataFile:
        return self._paths.file(shard.spans[0].file)

    def spelled_numbers(self, columns: list[str]) -> list[str]:
        if self.layout == "images":
            return []
        table = next(self._filled_tables())
        numeric, found = set(table.spelled_numbers()), match(columns, table.names, table.file.name)
        keys = _partition_values(table, columns)
        return [name for name, at in found.items() if at in numeric] + [key for key in keys if is_number(keys[key])]

    def decimal_mark(self) -> str | None:
        return (self.config.decimal or self._shared_mark) if self.csv_tables() else None

    def csv_tables(self) -> list[CsvTable]:
        tables = () if self.layout == "images" else self._filled_tables()
        return [table for table in tables if isinstance(table, CsvTable)]

    def evidence(self, name: str, whole: bool = False) -> Evidence:
        """What a CSV file shows of its decimal mark."""
        table = self._table(name)
        assert isinstance(table, CsvTable)
        with self._reading(name):
            return table.decimal_evidence(whole=True) if whole else table.first_evidence

    @cached_property
    def _shared_mark(self) -> str | None:
        files = [self.evidence(table.file.name) for table in self.csv_tables()]
        return shared_mark(files, lambda name: self.evidence(name, whole=True))

    def _decimal_of(self, table: CsvTable) -> str:
        """Only a file that could not be read alone looks to the others, so an added file changes no reading."""
        evidence = table.first_evidence
        return evidence.mark or (evidence.doubtful and self._shared_mark) or "point"

    def _partition_columns(self, table: Table) -> list[str]:
        """A key is a column where the config or the user's code asks for it, so it never becomes a default input."""
        config, keys = self.config, list(partition_keys(table.file.parent))
        if not keys:
            return []
        stored = match(keys, table.names, table.file.name)
        keys = [key for key in keys if key not in stored]
        is_input_open = config.input is None or any(map(glob.has_magic, columns_of(config.input)))
        if (self.needs.all_columns or config.remakes_samples) and not (is_input_open and config.remakes_samples):
            return keys
        return list(_partition_values(table, named(config)))

    def _verify(self, span: Span) -> None:
        file = self._paths.file(span.file)
        parts = [file, *(DataFile(file.filesystem, file.parent, name) for name in companions(self.config))]
        for part, mark in zip(parts, own_part(span.fingerprint).split("+")):
            self._watch.verify(part, mark)

    def _cursor_for(self, span: Span, columns: list[str]) -> _Cursor:
        cursor, key = self._cursor, (span.file, span.fingerprint, columns, span.dialect)
        if cursor and cursor.key == key and cursor.row <= span.start:
            streamed = span.dialect and (span.dialect["encoding"] != "utf-8" or compression_of(span.file))
            if streamed or cursor.row >= span.entry[0]:
                return cursor
        table = self._tables.get(span.file)
        if table is None or table.dialect != span.dialect:
            table = self._open(span.file, span.dialect)
        return _Cursor(key, span.entry[0], _blocks(table, span, columns))

    def _image_rows(self, shard: Shard, columns: list[str]) -> InputRows:
        files = [ImageFile(self._paths.file(name), mark) for name, mark in shard.files.items()]
        names, own = list(shard.files), posixpath.basename(files[0].file.folder)
        held: list[list[Any]] = [files, [name.partition("/")[0] if "/" in name else own for name in names]]
        found = match(columns, _IMAGE_COLUMNS, "The folder")
        return InputRows(len(names), {name: held[at] for name, at in found.items()}, ids=pa.array(names))

    def _filled_tables(self) -> Iterator[Table]:
        for file in self._paths.listing.files:
            with self._reading(file.name):
                has_rows = file.size and self._table(file.name).count
            if has_rows:
                yield self._table(file.name)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            self._tables[name] = self._open(name, None)
        return self._tables[name]

    def _open(self, name: str, dialect: dict[str, Any] | None) -> Table:
        kind = TABLES[str(format_of(name, self.config.format))]
        return kind(self._paths.file(name), self.config, self.needs, dialect)

    @contextmanager
    def _reading(self, name: str, planning: bool = True) -> Iterator[None]:
        """Names the file that cannot be read. On a worker that is a failure, and the shard is tried again."""
        try:
            with outages(f"Reading {name}"):
                yield
        except (GradmillError, MemoryError):
            raise
        except (*_DAMAGE, *_DAMAGED_ARCHIVE) as error:
            message = uris.redact(f"Cannot read {name} as {format_of(name, self.config.format)}: {error}")
            raise (Refusal if planning else RunFailed)(message) from None


def _blocks(table: Table, span: Span, columns: list[str]) -> Iterator[InputRows]:
    values = _partition_values(table, columns)
    for rows in table.read(span.entry, match(columns, table.names, span.file)):
        repeated = {name: pa.repeat(value, rows.count) for name, value in values.items()}
        rows.columns |= repeated
        rows.as_typed |= repeated
        yield rows


def _partition_values(table: Table, columns: list[str]) -> dict[str, str]:
    """For each of the columns that the table's folder gives, and not the table itself."""
    keys = partition_keys(table.file.parent)
    if not keys:
        return {}
    stored, values = match(columns, table.names, table.file.name), list(keys.values())
    others = [name for name in columns if name not in stored]
    return {name: values[at] for name, at in match(others, list(keys), table.file.parent).items()}
