"""What a kind of data must provide: files, or a dataset that the user's code builds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from gradmill.data.config import DataConfig, Needs
from gradmill.data.files import DataFile
from gradmill.data.rows import InputRows
from gradmill.data.selection import Header
from gradmill.data.shards import Shard, Span


class Storage(ABC):
    """Rows as they are stored. A shard that it plans or reads holds rows of one table, or whole image files."""

    def __init__(self, config: DataConfig, needs: Needs, layout: str | None) -> None:
        self.config, self.needs, self._known_layout = config, needs, layout

    @property
    @abstractmethod
    def layout(self) -> str:
        """`single`, `tables` or `images`, which decides the default ids."""

    @abstractmethod
    def fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        """Of each file, in input order. An unchanged file keeps the one that is known."""

    @abstractmethod
    def headers(self) -> Iterator[Header]:
        """One for each file that has rows."""

    @abstractmethod
    def plan(self, shard_rows: int, fingerprints: Mapping[str, str]) -> Iterator[Shard]: ...

    @abstractmethod
    def read(self, shard: Shard, columns: list[str], planning: bool) -> Iterator[InputRows]:
        """In blocks, with the default ids. What cannot be read is a refusal while `planning`, and later a failure."""

    def default_ids(self, span: Span, start: int, count: int) -> pa.Array:
        numbers = np.arange(span.start + start, span.start + start + count)
        return pa.array(numbers if self.layout == "single" else [f"{span.file}:{row}" for row in numbers.tolist()])

    def table_file(self, shard: Shard) -> DataFile | None:
        """Relative paths in the shard's cells start beside it."""
        return None

    def spelled_numbers(self, columns: list[str]) -> list[str]:
        """Those of the columns that hold numbers as text."""
        return []

    def decimal_mark(self) -> str | None:
        return None

    def is_worth_scanning(self, columns: list[str]) -> bool:
        """Whether the driver can afford to read these columns of every row."""
        return True

    def is_worth_linking(self) -> bool:
        """Whether the driver can afford to read every row, to find the files that they point to."""
        return True
