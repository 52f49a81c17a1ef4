"""Formats with one record after another: plain text and JSON Lines, and the base of CSV."""

import codecs
import json
from abc import abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any

from gradmill.data.columns.optional import late_columns
from gradmill.data.formats import lines
from gradmill.data.formats.tables import Entry, Table
from gradmill.data.rows import DEEPEST, InputRows, from_samples, is_too_deep
from gradmill.errors import Refusal
from gradmill.status import Status

UNDECODABLE = "the row holds bytes that are not text in the file's encoding; data.encoding names another"
_WIDE_BLOCK_BYTES = 2**24


class RecordTable(Table):
    """The driver finds the dialect and the offsets of rows once, so that a worker starts in the middle."""

    @property
    def form(self) -> dict[str, Any]:
        if self.dialect is None:
            encoding = lines.detect_encoding(self.file, self.config.encoding)
            marked = next(lines.chunks(self.file, encoding), b"").startswith(codecs.BOM_UTF8)
            self.dialect = {"encoding": encoding, "start": 3 * marked}
            self.dialect["start"] += self._skipped_bytes()
            self.detect()
        return self.dialect

    def detect(self) -> None:
        """Adds what the format needs to the dialect."""

    def split(self, text: bytes, final: bool) -> list[bytes]:
        return lines.split_lines(text, final)

    def filled(self, records: list[bytes]) -> list[bytes]:
        """The records that are rows."""
        return [record for record in records if record.strip(b" \t\r\n\x1a")]

    @abstractmethod
    def parse(self, records: list[bytes], columns: dict[str, int]) -> InputRows: ...

    def text(self, offset: int) -> Iterator[bytes]:
        return lines.chunks(self.file, self.form["encoding"], offset)

    def records(self, offset: int) -> Iterator[list[bytes]]:
        return lines.records(self.text(offset), self.split, self.file.name)

    def first_rows(self) -> list[bytes]:
        return next(filter(None, map(self.filled, self.records(self.form["start"]))), [])

    def find_entries(self) -> list[Entry]:
        entries = [(0, self.form["start"])]
        for records in self.records(self.form["start"]):
            entries.append((entries[-1][0] + len(self.filled(records)), entries[-1][1] + sum(map(len, records))))
        return entries

    def read(self, entry: Entry, columns: dict[str, int]) -> Iterator[InputRows]:
        for records in self.blocks(entry[1], fewest_rows=min(len(columns), 1024)):
            rows = self.parse(records, columns)
            rows.nbytes = 4 * sum(map(len, records))
            yield rows

    def blocks(self, offset: int, fewest_rows: int) -> Iterator[list[bytes]]:
        """Each column of each block has a fixed cost, so a wide table needs more than a megabyte at a time."""
        held: list[bytes] = []
        for records in self.records(offset):
            held += self.filled(records)
            if held and (len(held) >= fewest_rows or sum(map(len, held)) > _WIDE_BLOCK_BYTES):
                yield held
                held = []
        if held:
            yield held

    def _skipped_bytes(self) -> int:
        above: list[bytes] = []
        if self.config.skip_lines:
            for block in lines.records(self.text(self.form["start"]), lines.split_lines, self.file.name):
                above += block
                if len(above) >= self.config.skip_lines:
                    break
        return sum(map(len, above[: self.config.skip_lines]))


class TextTable(RecordTable):
    hint = "Each line of a text file is one sample, in the column `text`. If it is a table, set data.format=csv."

    def find_names(self) -> list[str]:
        return ["text"]

    def parse(self, records: list[bytes], columns: dict[str, int]) -> InputRows:
        rows = InputRows(len(records), {})
        texts: list[str | None] = []
        for row, record in enumerate(records):
            try:
                texts.append(record.rstrip(b"\r\n").decode())
            except UnicodeDecodeError:
                texts.append(None)
                rows.reject(row, Status.BAD_INPUT, UNDECODABLE)
        rows.columns = dict.fromkeys(columns, texts)
        return rows


class JsonTable(RecordTable):
    """JSON Lines. A small file may also be one array of objects, or objects that span several lines."""

    def detect(self) -> None:
        first = [record.strip() for record in self.first_rows()[:2]]
        is_array = bool(first) and first[0].startswith(b"[") and (len(first) == 1 or _parsed(first[0]) is None)
        self.form["whole"] = is_array or first[:1] == [b"{"]

    def text(self, offset: int) -> Iterator[bytes]:
        if not self.form.get("whole"):
            return super().text(offset)
        text = b""
        for chunk in super().text(self.form["start"]):
            if len(text := text + chunk) > lines.ROW_LIMIT:
                raise Refusal(
                    f"{self.file.name} is one JSON document of over {lines.ROW_LIMIT >> 20} MB, which cannot be split "
                    "between workers. Save it as JSON Lines, one object on each line."
                )
        samples = chain.from_iterable(item if isinstance(item, list) else [item] for item in _documents(text.decode()))
        return iter(["".join(json.dumps(sample) + "\n" for sample in samples).encode()[offset - self.form["start"] :]])

    def find_names(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(filter(None, map(_parsed, self.first_rows())))))

    def parse(self, records: list[bytes], columns: dict[str, int]) -> InputRows:
        samples = list(map(_parsed, records))
        held = from_samples([sample or {} for sample in samples], {self.names[at] for at in columns.values()})
        rows = InputRows(len(records), {name: held[self.names[at]] for name, at in columns.items()})
        rows.columns |= late_columns([sample or {} for sample in samples], self.names)
        for row, sample in enumerate(samples):
            if sample is None:
                start = records[row][:60].decode(errors="replace").strip()
                rows.reject(row, Status.BAD_INPUT, f"the line is not valid JSON in UTF-8: {start}")
            elif records[row].count(b"[") + records[row].count(b"{") > DEEPEST:
                for name in (name for name, column in held.items() if is_too_deep(column[row])):
                    rows.reject(row, Status.BAD_INPUT, f"column {name!r} is nested more than {DEEPEST} deep")
                    held[name][row] = None
        return rows


def _parsed(record: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(record.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None
    if isinstance(value, list):
        return {str(position): item for position, item in enumerate(value)}
    return value if isinstance(value, dict) else {"text": value}


def _documents(text: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(), 0
    while (position := json.decoder.WHITESPACE.match(text, position).end()) < len(text):  # type: ignore[attr-defined]
        value, position = decoder.raw_decode(text, position)
        yield value
