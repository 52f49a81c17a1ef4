"""The fields of structs and of JSON objects, as columns with dotted names such as `geo.lat`."""

from collections.abc import Iterator, Mapping
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.rows import DEEPEST, Column, cells


def paths_in(column: Column, depth: int = 0) -> Iterator[tuple[list[str], bool]]:
    """The keys that lead to each field, and whether that field has none of its own."""
    if isinstance(column, pa.StructArray):
        keys = [field.name for field in column.type]
    elif isinstance(column, list) and depth < DEEPEST:
        keys = list(dict.fromkeys(chain.from_iterable(cell for cell in column if isinstance(cell, Mapping))))
    else:
        keys = []
    for key in keys:
        inner = list(paths_in(field(column, [key]), depth + 1))
        yield [key], not inner
        yield from (([key, *path], is_leaf) for path, is_leaf in inner)


def field(column: Column, keys: list[str]) -> Column:
    """Empty in the rows that lack it."""
    for key in keys:
        if isinstance(column, pa.StructArray) and column.type.get_field_index(key) >= 0:
            column = pc.struct_field(column, [column.type.get_field_index(key)])
        else:
            column = [cell.get(key) if isinstance(cell, Mapping) else None for cell in cells(column)]
    return column
