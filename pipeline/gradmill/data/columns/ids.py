"""The Arrow types of ids and other copied cells, and the check that ids are unique."""

import json
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.rows import Column, cells

_WHOLE = r"^(0|-?[1-9]\d{0,17})$"  # written as a number would be, so that `007` stays text
_FRACTION = r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d+)?$"


def typed(column: Column, spelled: bool) -> pa.Array:
    """A column in its natural Arrow type. `spelled` text becomes numbers if nothing is lost by that."""
    if not isinstance(column, pa.Array):
        values = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in cells(column)]
        try:
            column = pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            column = _texts(values)
    if spelled and pa.types.is_string(column.type):
        column = without_empty_texts(column)
        for pattern, kind in ((_WHOLE, pa.int64()), (_FRACTION, pa.float64())):
            if pc.all(pc.match_substring_regex(column, pattern)).as_py():
                return column.cast(kind)
    if column.null_count == len(column) and pa.types.is_string(column.type):
        return pa.nulls(len(column))
    return column.cast(pa.float32()) if column.type == pa.float16() else column


def without_empty_texts(column: pa.Array) -> pa.Array:
    # Before Arrow 24, `if_else` corrupts a slice of a text column.
    is_empty = pc.equal(column, "").fill_null(True).to_numpy(zero_copy_only=False)
    return column.take(pa.array(np.arange(len(column)), mask=is_empty))


def widened(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (first, second)]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()


def conformed(column: Column, kind: pa.DataType, spelled: bool) -> pa.Array:
    array = typed(column, spelled and kind != pa.string())
    if spelled and kind == pa.string() and array.type == kind:
        return without_empty_texts(array)
    if kind == pa.string() and not (array.type == kind or pa.types.is_integer(array.type)):
        return _texts(array.to_pylist())
    return array.cast(kind)


def id_type(array: pa.Array) -> pa.DataType:
    """Integers, also those that pandas saved as floats; anything else as text."""
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        try:
            return array.cast(pa.int64()).type
        except pa.ArrowInvalid:
            pass
    return pa.string()


class Repeats:
    """Finds values that may occur twice. Their hashes go to disk in buckets, so memory stays flat."""

    _BUCKETS, _HELD = 64, 2**17

    def __init__(self) -> None:
        self._held: list[np.ndarray] = []
        self._count = 0
        self._files: list[Any] = []

    def add(self, values: list[str]) -> None:
        self._held.append(np.fromiter(map(hash, values), np.int64, len(values)))
        self._count += len(values)
        if self._count >= self._HELD:
            self._spill()

    def hashes(self, most: int = 1000) -> set[int]:
        found: set[int] = set()
        for bucket in self._buckets():
            bucket = np.sort(bucket)
            found.update(bucket[1:][bucket[1:] == bucket[:-1]][: most - len(found)].tolist())
        return found

    def _spill(self) -> None:
        self._files = self._files or [tempfile.TemporaryFile() for _ in range(self._BUCKETS)]  # noqa: SIM115
        hashes = np.concatenate([np.empty(0, np.int64), *self._held])
        buckets = hashes % self._BUCKETS
        for index, file in enumerate(self._files):
            file.write(hashes[buckets == index].tobytes())
        self._held, self._count = [], 0

    def _buckets(self) -> Iterable[np.ndarray]:
        if self._files:
            self._spill()
        elif self._held:
            yield np.concatenate(self._held)
        for file in self._files:
            with file:
                file.seek(0)
                yield np.frombuffer(file.read(), np.int64)


def _texts(values: list[Any]) -> pa.Array:
    texts = [json.dumps(value, default=str) if isinstance(value, list | dict) else value for value in values]
    return pa.array([None if text is None else str(text).encode(errors="replace") for text in texts], pa.string())
