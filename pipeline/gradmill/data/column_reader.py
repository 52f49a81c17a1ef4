"""Finds what the first rows show of the columns, and reads them, the fields of structs too."""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from urllib.parse import quote, unquote

import numpy as np

from gradmill.data.columns import fields, images, vectors
from gradmill.data.columns.optional import OPTIONAL_COLUMNS
from gradmill.data.config import columns_of
from gradmill.data.facts import Facts
from gradmill.data.fingerprints import LINKS, Fingerprinter, own_part
from gradmill.data.links import Finder, LinkedFiles, names_files, path_in
from gradmill.data.rows import Column, InputRows, cells
from gradmill.data.selection import Header, Selection, named_fields, select
from gradmill.data.shards import Shard
from gradmill.data.storage import Storage
from gradmill.data.stores import outages
from gradmill.errors import Refusal, RunFailed, listed
from gradmill.targets import require
from gradmill.uris import redact

_FIRST_ROWS = 32


class ColumnReader:
    def __init__(self, storage: Storage, facts: Facts | None) -> None:
        self._storage, self._config, self._facts = storage, storage.config, facts
        self._own: dict[str, str] | None = None  # each file's fingerprint, without the files that it points to
        self.finder = Finder()
        self.refusal: Refusal | None = None  # kept for `describe`, since a fingerprint can be had of any file

    def fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        """A table's goes on with that of the files its rows point to, and with the columns that point to them.

        One that is known without them stays so while the table does, as in the runs of release 0.1.
        """
        self._own = self._storage.fingerprints({name: own_part(mark) for name, mark in known.items()})
        marks, fingerprinter = dict(self._own), Fingerprinter()
        for name, own in self._own.items():
            known_own, *links = known.get(name, "").split(LINKS)
            if own == known_own:
                columns = list(map(unquote, links[1:]))
            else:
                links, columns = [], self._link_columns
            if columns and (shard := next(self._storage.plan(2**62, {name: own}), None)):
                linked = self._linked(shard, columns, fingerprinter, links[0] if links else None)
                marks[name] = LINKS.join([own, linked, *map(quote, columns)])
        return marks

    def read(self, shard: Shard, columns: list[str], planning: bool) -> Iterator[InputRows]:
        for rows in self._storage.read(shard, self.stored(columns), planning):
            held = rows.columns
            if self.fields:
                held |= {name: fields.field(held[path[0]], path[1:]) for name, path in self._fields_in(columns, held)}
                rows.columns = {name: held[name] for name in (*columns, *OPTIONAL_COLUMNS) if name in held}
            rows.nbytes += sum(map(vectors.dense_bytes, rows.columns.values()))
            yield rows

    def stored(self, columns: list[str]) -> list[str]:
        """The columns that hold these."""
        return list(dict.fromkeys(self.fields[name][0] if name in self.fields else name for name in columns))

    @cached_property
    def fields(self) -> dict[str, list[str]]:
        if self._facts:
            return self._facts.fields
        return named_fields(self._config, self.header, self._first_stored)

    @cached_property
    def header(self) -> Header:
        """Of the first file with rows."""
        if (header := next(self._storage.headers(), None)) is None:
            raise Refusal(f"The dataset is empty: {listed(self._marks(), 3)} has no rows.")
        return header

    @cached_property
    def selection(self) -> Selection:
        header = self.header._replace(names=[*self.header.names, *self.fields])
        return select(self._config, self._storage.needs, header)

    @cached_property
    def image_columns(self) -> list[str]:
        """Text is a path to an image only in an input, or in a target beside an input of images: a mask."""
        inputs = set() if self._storage.needs.text else set(columns_of(self.selection.input or self._config.input))
        found = self._holding_images(paths_in=inputs)
        if found and (targets := set(columns_of(self.selection.target))):
            found = self._holding_images(paths_in=inputs | targets)
        if found:
            require("PIL.Image", "Reading images")
        return found

    def _holding_images(self, paths_in: set[str]) -> list[str]:
        found = []
        for name, column in self._first_cells.items():
            filled = [cell for cell in column if cell is not None and not (isinstance(cell, str) and not cell)]
            if 2 * sum(images.refers_to_image(cell, name in paths_in) for cell in filled) > len(filled):
                found.append(name)
        return found

    @cached_property
    def _link_columns(self) -> list[str]:
        """Those of paths to images, and those of paths to any file if the user's code may open it."""
        if self._storage.layout == "images":
            return []
        try:
            first_cells, decoded = self._first_cells, self.image_columns
        except Refusal as refusal:
            self.refusal = refusal
            return []
        table = self._storage.table_file(self._first_shard())
        may_open = self._config.remakes_samples or self._storage.needs.all_columns
        found = []
        for name, column in first_cells.items():
            if name in decoded:
                is_link = any(map(path_in, column))
            else:
                with outages(f"Looking for the files in column {name!r}"):
                    is_link = may_open and names_files(column, self.finder, table)
            if is_link and self._storage.is_worth_linking():
                found.append(name)
        return found

    @cached_property
    def _first_cells(self) -> dict[str, list]:
        columns = self.selection.columns
        rows = next(self.read(self._first_shard(), columns, planning=True))
        most = _FIRST_ROWS if len(columns) < 50 else 2
        return {
            name: cells(column[:most])
            for name, column in rows.columns.items()
            if not isinstance(column, np.ndarray) or column.dtype.kind == "U"
        }

    def _first_stored(self, columns: list[str]) -> dict[str, Column]:
        return next(self._storage.read(self._first_shard(1024), columns, planning=True)).columns

    def _first_shard(self, rows: int = _FIRST_ROWS) -> Shard:
        return next(self._storage.plan(rows, self._marks()))

    def _marks(self) -> dict[str, str]:
        if self._own is None:
            self._own = self._storage.fingerprints({})
        return self._own

    def _fields_in(self, columns: list[str], held: Mapping[str, Column]) -> list[tuple[str, list[str]]]:
        return [(name, self.fields[name]) for name in columns if name in self.fields and self.fields[name][0] in held]

    def _linked(self, shard: Shard, columns: list[str], fingerprinter: Fingerprinter, known: str | None) -> str:
        doing = f"Reading the files that {shard.spans[0].file} points to"
        try:
            with outages(doing):
                linked = LinkedFiles(partial(self._paths, shard, columns), self.finder, self._storage.table_file(shard))
                return fingerprinter(linked, known, linked.count)
        except OSError as error:
            raise RunFailed(redact(f"{doing} failed: {error}")) from None

    def _paths(self, shard: Shard, columns: list[str]) -> Iterator[str]:
        for rows in self.read(shard, columns, planning=True):
            for column in rows.columns.values():
                yield from filter(None, map(path_in, cells(column)))
