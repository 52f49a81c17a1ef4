"""The units of work. They depend on the data alone, never on the workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


class Span(NamedTuple):
    """Consecutive rows of one file."""

    file: str  # relative to the data's folder
    fingerprint: str
    start: int
    rows: int
    entry: tuple[int, int] = (0, 0)  # the last row at or before `start` where reading can begin, and its offset


@dataclass(frozen=True, slots=True)
class Shard:
    """Rows of one table, or many whole image files."""

    spans: tuple[Span, ...]
    dialect: dict[str, Any] | None = None  # how a text file is written

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    @property
    def files(self) -> dict[str, str]:
        return {span.file: span.fingerprint for span in self.spans}

    def to_json(self) -> dict[str, Any]:
        spans = [[*span[:-1], *span.entry] for span in self.spans]
        return {"spans": spans, "dialect": self.dialect} if self.dialect else {"spans": spans}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Shard":
        spans = (Span(file, mark, start, rows, (row, at)) for file, mark, start, rows, row, at in stored["spans"])
        return cls(tuple(spans), stored.get("dialect"))


def ranges(rows: int, most: int) -> Iterator[tuple[int, int]]:
    """The start and the size of each run of at most `most` rows."""
    return ((start, min(most, rows - start)) for start in range(0, rows, most))
