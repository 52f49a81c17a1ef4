"""A job's data: settles its facts, plans shards, and reads them as rows."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any, Protocol

import pyarrow as pa

from gradmill.data.column_reader import ColumnReader
from gradmill.data.columns import images
from gradmill.data.columns.ids import conformed
from gradmill.data.columns.kept import kept_cells
from gradmill.data.columns.names import require_columns, roles
from gradmill.data.columns.optional import with_optional
from gradmill.data.columns.template import Template
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.facts import Facts
from gradmill.data.previews import preview
from gradmill.data.rows import InputRows, windows
from gradmill.data.samples import Preparation
from gradmill.data.shards import Shard, packed
from gradmill.data.storage import Storage
from gradmill.data.survey import ID, Block, survey
from gradmill.errors import Refusal
from gradmill.schemas import decode_schema
from gradmill.targets import as_json

_LATER_KEYS = ("template", "collate")  # they count only when set, so that the facts of release 0.1's runs stay valid


class DocumentSplitter(Protocol):
    """What `data.truncate=split` needs from a task."""

    def split(self, rows: InputRows) -> dict[int, list[Any]]:
        """The pieces of each row that can be used. It rejects the others."""

    def text_of(self, piece: Any) -> Any: ...


class Source:
    """The driver calls `files`, `describe` and `plan`. A worker is given the facts, and only calls `read`."""

    def __init__(self, storage: Storage, config: DataConfig, needs: Needs, facts: Facts | None) -> None:
        self.storage, self.config, self.needs, self._facts = storage, config, needs, facts
        self.reader = ColumnReader(storage, facts)
        self.splitter: DocumentSplitter | None = None  # is set by whoever has loaded the model
        self._files: dict[str, str] | None = None

    @property
    def layout(self) -> str:
        return self.storage.layout

    @property
    def facts(self) -> Facts:
        return self._facts or self.describe()

    @property
    def schema(self) -> pa.Schema:
        """Of the output's id and kept columns."""
        return self._stored_schema

    @cached_property
    def _stored_schema(self) -> pa.Schema:
        return decode_schema(self.facts.schema)

    def files(self, known: Mapping[str, str] | None = None) -> dict[str, str]:
        """Each file's fingerprint, in input order. An unchanged file keeps the one that is known."""
        if self._files is None or known:
            self._files = self.reader.fingerprints(known or {})
        return self._files

    def plan(self, shard_rows: int, files: Iterable[str] | None = None) -> list[Shard]:
        marks = self.files()
        shards = self.storage.plan(shard_rows, marks if files is None else {name: marks[name] for name in files})
        if self.layout == "images":
            return list(shards)
        tables = groupby(self._shards(shards, shard_rows), lambda shard: shard.spans[0].file)
        return list(packed((list(table) for _, table in tables), shard_rows))

    def describe(self, previous: Facts | None = None) -> Facts:
        """Checks the data, and settles what workers must agree on. `previous` facts keep their types and classes."""
        left_out = ["path", "on_change", *(key for key in _LATER_KEYS if getattr(self.config, key) is None)]
        settings = {key: value for key, value in as_json(self.config).items() if key not in left_out}
        asked = [self.needs.target, self.needs.classes, self.needs.indices, self.needs.text, self.needs.all_columns]
        state = json.dumps([settings, asked, self.files(), *self.needs.optional], default=str)
        digest = hashlib.sha256(state.encode()).hexdigest()[:20]
        self._facts = previous if previous and previous.digest == digest else self._settle(previous, digest)
        self.__dict__.pop("_stored_schema", None)
        return self._facts

    def read(self, shard: Shard, window_rows: int = 4096, threads: int = 1) -> Iterator[InputRows]:
        """The shard's rows in order, at most `window_rows` and some 64 MB at a time. `threads` decode the images."""
        tables = [shard] if self.layout == "images" else [Shard((span,)) for span in shard.spans]
        return windows(chain.from_iterable(self._rows(table, threads) for table in tables), window_rows)

    def head(self, count: int = 64) -> InputRows:
        """The first rows, from several files if need be."""
        shards = self.storage.plan(count, self.files())
        return next(windows(chain.from_iterable(map(self._rows, shards)), count))

    def fetch(self, ids: Iterable[Any]) -> dict[Any, Any]:
        """What a few samples look like before the transform: text, a PIL image, or an array."""
        found = {
            row.ids[0].as_py(): preview(row, self.config, self.facts, self._decoder(shard))
            for row, shard in self._find(ids)
        }
        return {sample_id: shown for sample_id, shown in found.items() if shown is not None}

    def _find(self, ids: Iterable[Any]) -> Iterator[tuple[InputRows, Shard]]:
        """The stored row of each id, and a shard that holds it."""
        wanted, files = set(ids), self.files()
        if self.config.id is None and self.layout == "tables":  # each id names its file
            named = {str(sample_id).rpartition(":")[0] for sample_id in wanted}
            files = {name: mark for name, mark in files.items() if name in named}
        for shard in self.storage.plan(256, files):
            if not wanted:
                break
            if self.config.id is None and wanted.isdisjoint(self._default_ids(shard)):
                continue
            for rows in self._identified(shard):
                for row, sample_id in enumerate(rows.ids.to_pylist()):
                    if sample_id in wanted:
                        wanted.remove(sample_id)
                        yield rows[row : row + 1], shard

    def _shards(self, stored: Iterable[Shard], most: int) -> Iterable[Shard]:
        """Each stored row is one row of the output, so the storage's shards serve as they are."""
        return stored

    def _default_ids(self, shard: Shard) -> list[Any]:
        if self.layout == "images":
            return list(shard.files)
        return list(self.storage.default_ids(shard.spans[0], 0, shard.rows).to_pylist())

    def _settle(self, previous: Facts | None, digest: str) -> Facts:
        config, reader = self.config, self.reader
        _ = self._preparation  # refuses a function that cannot be found
        if reader.refusal:
            raise reader.refusal
        selection = reader.selection
        for place, names, hint in self.storage.headers():
            require_columns(reader.stored(selection.required), names, place, hint)
        decimal = self.storage.decimal_mark()
        if previous and previous.decimal and decimal not in (None, previous.decimal):
            raise Refusal(
                f"The run's numbers were read with a decimal {previous.decimal}, and the files now have a decimal "
                f"{decimal}. Save them as before, or start over with output.overwrite=true."
            )
        label = None if selection.label in reader.image_columns else selection.label
        all_names = (header.names for header in self.storage.headers())
        facts = Facts(
            digest=digest,
            layout=self.layout,
            rows=sum(shard.rows for shard in self.storage.plan(2**62, self.files())),
            columns=with_optional(selection.columns, self.needs, selection.input, all_names),
            input=selection.input,
            target=selection.target,
            images=reader.image_columns,
            spelled_numbers=self.storage.spelled_numbers(selection.columns) if config.remakes_samples else [],
            decimal=decimal,
            fields=reader.fields,
            **survey(self._scan, config, self.needs, label, previous, self.layout),
        )
        return self._with_collated_roles(facts) if config.remakes_samples and not config.transform else facts

    def _with_collated_roles(self, facts: Facts) -> Facts:
        """Only its result shows which columns `data.collate` makes."""
        self._facts = facts
        try:
            rows = self.head(16)
        finally:
            self._facts = None
        if not rows.usable():
            raise Refusal(f"None of the first {rows.count} samples can be used. In the first, {rows.problems[0][1]}.")
        names, place = list(rows.columns), "The result of data.collate"
        input_, target = roles(self.config, self.needs, names, place)
        if missing := [name for name in columns_of([input_, target]) if name not in names]:
            raise Refusal(f"{place} has no column {missing[0]!r}, only {', '.join(names)}.")
        return replace(facts, input=input_, target=target)

    def _scan(self, columns: list[str]) -> Iterator[Block]:
        if not self.storage.is_worth_scanning(self.reader.stored(columns)):
            return
        for shard in self.storage.plan(2**16 if self.layout == "images" else 2**62, self.files()):
            start = 0
            for rows in self.reader.read(shard, columns, planning=True):
                yield rows, self._namer(shard, start), shard.spans[0].is_spelled
                start += rows.count

    def _namer(self, shard: Shard, start: int) -> Callable[[int], str]:
        if self.layout == "images":
            return lambda row: shard.spans[start + row].file
        return lambda row: f"row {start + row} of {shard.spans[0].file}"

    @cached_property
    def _preparation(self) -> Preparation:
        return Preparation(self.config)

    def _decoder(self, shard: Shard) -> Callable[[Any], Any]:
        return partial(images.decode, table=self.storage.table_file(shard), finder=self.reader.finder)

    def _identified(self, shard: Shard) -> Iterator[InputRows]:
        types = self._stored_schema
        for rows in self.reader.read(shard, self.facts.columns, planning=False):
            if self.config.id is not None:
                kind = types.field(ID).type
                rows.ids = conformed(rows.columns[str(self.config.id)], kind, shard.spans[0].is_spelled)
            rows.kept = {name: kept_cells(rows, name, types.field(name).type) for name in self.config.keep}
            if self.config.template is not None:
                Template(self.config.template).fill(rows)
            yield rows

    def _rows(self, shard: Shard, threads: int = 1) -> Iterator[InputRows]:
        for rows in self._identified(shard):
            yield from self._prepared(rows, shard, threads)

    def _prepared(self, rows: InputRows, shard: Shard, threads: int = 1) -> Iterable[InputRows]:
        if self.config.remakes_samples or self.facts.images:
            return self._preparation(rows, self.facts, self._decoder(shard), threads)
        return [rows]
