"""Columns that a task reads if the data has them, such as a chat's `tools`."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradmill.data.columns.names import plain
from gradmill.data.config import Needs, columns_of


def with_optional(columns: list[str], needs: Needs, input_: Any, headers: Iterable[list[str]]) -> list[str]:
    """`columns`, and the optional ones that any file has. A file without one gives empty cells."""
    if not needs.optional or (not isinstance(input_, Mapping) and len(columns_of(input_)) > 2):
        return columns
    wanted = set(needs.optional) - set(map(plain, columns))
    found = {plain(name): name for names in headers for name in names if plain(name) in wanted}
    if found.keys() <= {"input_ids"}:  # it only tells whether the others describe the input
        return columns
    return [*columns, *found.values()]
