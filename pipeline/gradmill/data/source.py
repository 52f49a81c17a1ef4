"""What every source does: settle the facts of its data, plan shards, and read them as rows."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gradmill.data.columns import images
from gradmill.data.columns.ids import conformed
from gradmill.data.columns.names import match, named, require_columns, roles
from gradmill.data.columns.numbers import to_numbers
from gradmill.data.columns.optional import with_optional
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.facts import Facts
from gradmill.data.files import DataFile
from gradmill.data.rows import InputRows, cells, is_sequence, windows
from gradmill.data.samples import prepared
from gradmill.data.shards import Shard, Span
from gradmill.data.survey import ID, Block, survey
from gradmill.errors import Refusal
from gradmill.schemas import decode_schema
from gradmill.targets import as_json, locate, require


class Source(ABC):
    """The driver calls `files`, `describe` and `plan`. A worker is given the facts, and only calls `read`."""

    def __init__(self, config: DataConfig, needs: Needs, facts: Facts | None) -> None:
        self.config, self.needs, self._facts = config, needs, facts
        self._files: dict[str, str] | None = None

    @property
    @abstractmethod
    def layout(self) -> str:
        """`single`, `tables` or `images`, which decides the default ids."""

    @abstractmethod
    def _fingerprints(self, known: Mapping[str, str]) -> dict[str, str]: ...

    @abstractmethod
    def _headers(self) -> Iterator[tuple[str, list[str], str]]:
        """For each file with rows: its name, its columns, and a hint for when one is missing."""

    @abstractmethod
    def _plan(self, shard_rows: int, files: list[str]) -> Iterator[Shard]: ...

    @abstractmethod
    def _read(self, shard: Shard, columns: list[str]) -> Iterator[InputRows]:
        """The shard's rows as they are stored, in blocks, with the default ids."""

    def _spelled_numbers(self, columns: list[str]) -> list[str]:
        return []

    def _table_file(self, shard: Shard) -> DataFile | None:
        return None

    def files(self, known: Mapping[str, str] | None = None) -> dict[str, str]:
        """Each file's fingerprint, in input order. An unchanged file keeps the one that is known."""
        if self._files is None or known:
            self._files = self._fingerprints(known or {})
        return self._files

    def count(self) -> int:
        return self.facts.rows

    def plan(self, shard_rows: int, files: Iterable[str] | None = None) -> list[Shard]:
        return list(self._plan(shard_rows, list(self.files() if files is None else files)))

    @property
    def facts(self) -> Facts:
        return self._facts or self.describe()

    @cached_property
    def schema(self) -> pa.Schema:
        return decode_schema(self.facts.schema)

    def describe(self, previous: Facts | None = None) -> Facts:
        """Checks the data, and settles what workers must agree on. `previous` facts keep their types and classes."""
        settings = {key: value for key, value in as_json(self.config).items() if key not in ("path", "on_change")}
        asked = [self.needs.target, self.needs.classes, self.needs.indices, self.needs.text, self.needs.all_columns]
        state = json.dumps([settings, asked, self.files(), *self.needs.optional], default=str)
        digest = hashlib.sha256(state.encode()).hexdigest()[:20]
        self._facts = previous if previous and previous.digest == digest else self._settle(previous, digest)
        self.__dict__.pop("schema", None)
        return self._facts

    def read(self, shard: Shard, window_rows: int = 4096) -> Iterator[InputRows]:
        """The shard's rows in order, at most `window_rows` and some 64 MB of input at a time."""
        return windows(self._prepared(shard), window_rows)

    def head(self, count: int = 64) -> InputRows:
        return next(self.read(next(self._plan(count, list(self.files()))), count))

    def fetch(self, ids: Iterable[Any]) -> dict[Any, Any]:
        """What a few samples look like before the transform: text, a PIL image, or an array."""
        wanted = set(ids)
        found: dict[Any, Any] = {}
        id_column = columns_of(self.config.id)
        for shard in self._plan(256, list(self.files())):
            if len(found) == len(wanted):
                break
            if not id_column and wanted.isdisjoint(self._default_ids(shard)):
                continue
            for rows in self._identified(shard, self.facts.columns):
                for row, sample_id in enumerate(rows.ids.to_pylist()):
                    if sample_id in wanted and (shown := self._preview(rows[row : row + 1], shard)) is not None:
                        found[sample_id] = shown
        return found

    def _default_ids(self, shard: Shard) -> list[Any]:
        if self.layout == "images":
            return list(shard.files)
        return list(self._numbered(shard.spans[0], 0, shard.rows).to_pylist())

    def _numbered(self, span: Span, start: int, count: int) -> pa.Array:
        numbers = np.arange(span.start + start, span.start + start + count)
        return pa.array(numbers if self.layout == "single" else [f"{span.file}:{row}" for row in numbers.tolist()])

    def _settle(self, previous: Facts | None, digest: str) -> Facts:
        config, needs = self.config, self.needs
        self._facts = None
        headers = self._headers()
        place, names, hint = next(headers, (None, [], ""))
        if place is None:
            raise Refusal(f"The dataset is empty: {', '.join(list(self.files())[:3])} has no rows.")
        if config.transform:  # the input and the target may be columns that it makes
            _ = self._transform  # refuses a name that cannot be found
            input_, target, required = None, None, columns_of([config.id, config.keep])
            usual = columns_of(config.target) or ["label", "target"]
            label = next(iter(match(usual, names, place)), None) if len(columns_of(config.target)) < 2 else None
        else:
            require_columns([name for name in named(config) if not set("*?[") & set(name)], names, place, hint)
            input_, target = roles(config, needs, names, place)
            required = columns_of([config.id, input_, target, config.keep, list(config.categories)])
            label = target if isinstance(target, str) else None
        found = match([*required, *named(config)], names, place)
        others = [name.strip() for at, name in enumerate(names) if at not in found.values()]
        columns = [*found, *others] if config.transform or needs.all_columns else required
        label = label if needs.classes and label in columns else None
        for header in [(place, names, hint), *headers]:
            require_columns(columns_of([required, label]), header[1], header[0], header[2])
        columns = with_optional(columns, needs, input_, (names for _, names, _ in self._headers()))
        return Facts(
            digest=digest,
            layout=self.layout,
            rows=sum(shard.rows for shard in self._plan(2**62, list(self.files()))),
            columns=columns,
            input=input_,
            target=target,
            images=self._image_columns(columns, columns_of(input_ or config.input)),
            spelled_numbers=self._spelled_numbers(columns) if config.transform else [],
            **survey(self._scan, config, needs, label, previous, self.layout),
        )

    def _image_columns(self, columns: list[str], inputs: list[str]) -> list[str]:
        shard = next(self._plan(32, list(self.files())))
        found = []
        for name, column in next(self._read(shard, columns)).columns.items():
            if isinstance(column, np.ndarray) and column.dtype.kind != "U":
                continue
            filled = [cell for cell in cells(column[: 32 if len(columns) < 50 else 2]) if cell is not None]
            paths = name in inputs and not self.needs.text
            if 2 * sum(images.refers_to_image(cell, paths) for cell in filled) > len(filled):
                require("PIL.Image", "Reading images")
                found.append(name)
        return found

    def _scan(self, columns: list[str]) -> Iterator[Block]:
        for shard in self._plan(2**16 if self.layout == "images" else 2**62, list(self.files())):
            start = 0
            for rows in self._read(shard, columns):
                yield rows, self._namer(shard, start), _is_spelled(shard)
                start += rows.count

    def _namer(self, shard: Shard, start: int) -> Callable[[int], str]:
        if self.layout == "images":
            return lambda row: shard.spans[start + row].file
        return lambda row: f"row {start + row} of {shard.spans[0].file}"

    @cached_property
    def _transform(self) -> Callable[[dict[str, Any]], Any] | None:
        transform = locate(self.config.transform) if self.config.transform else None
        if transform is not None and not callable(transform):
            raise Refusal(f"data.transform must name a function, and {self.config.transform} is not one.")
        return transform

    def _identified(self, shard: Shard, columns: list[str]) -> Iterator[InputRows]:
        spelled = _is_spelled(shard)
        for rows in self._read(shard, columns):
            if self.config.id is not None:
                rows.ids = conformed(rows.columns[str(self.config.id)], self.schema.field(ID).type, spelled)
            for name in self.config.keep:
                rows.kept[name] = conformed(rows.columns[name], self.schema.field(name).type, spelled)
            yield rows

    def _prepared(self, shard: Shard) -> Iterator[InputRows]:
        for rows in self._identified(shard, self.facts.columns):
            if self._transform or self.facts.images:
                yield from prepared(
                    rows, self.facts, self._transform, self._table_file(shard), self.config.empty_as_nan
                )
            else:
                yield rows

    def _preview(self, rows: InputRows, shard: Shard) -> Any:
        facts = self.facts
        aside = columns_of([self.config.id, self.config.target, self.config.keep])
        names = [name for name in columns_of(facts.input or self.config.input) if name in rows.columns]
        names = facts.images or names or [name for name in rows.columns if name not in aside]
        values = [cells(rows.columns[name])[0] for name in names]
        if rows.problems or not values:
            return None
        try:
            if facts.images or images.is_image(values[0]):
                return images.decode(values[0], self._table_file(shard))
        except ValueError:
            return None
        if len(names) > 1 and not self.config.shape and not any(map(is_sequence, values)):
            return ", ".join(
                f"{name}: {value:.6g}" if isinstance(value, float) else f"{name}: {value}"
                for name, value in zip(names, values)
            )
        numbers = [to_numbers([value], empty_as_nan=True) for value in values]
        if any(each.faults for each in numbers):
            return "\n".join(map(_as_text, values))
        arrays = [each.values[0] for each in numbers]
        array = arrays[0] if len(arrays) == 1 else np.concatenate([np.ravel(each) for each in arrays])
        try:
            return array.reshape(self.config.shape or array.shape)
        except ValueError:
            return array


def _is_spelled(shard: Shard) -> bool:
    return "delimiter" in (shard.dialect or ())


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        return "\n".join(": ".join(map(str, reversed(dict(sorted(turn.items())).values()))) for turn in value)
    return str(value)
