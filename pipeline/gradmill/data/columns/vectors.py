"""The vectors of Spark ML, which it stores as structs. A sparse one lists its size, its indices and their values."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.rows import Column

_KEYS = {"type", "size", "indices", "values"}
_DENSE = 1
_LONGEST = 2**26


def is_vector(cell: Any) -> bool:
    return isinstance(cell, dict) and {"type", "values"} <= cell.keys() <= _KEYS


def dense(cell: dict[str, Any]) -> Any:
    if cell["type"] == _DENSE:
        return cell["values"]
    size, indices, values = cell.get("size"), cell.get("indices") or [], cell["values"] or []
    if not isinstance(size, int) or not 0 <= size <= _LONGEST:
        raise ValueError(f"holds a sparse vector of size {size}, and the limit is {_LONGEST:,}")
    if len(indices) != len(values) or not all(isinstance(index, int) and 0 <= index < size for index in indices):
        raise ValueError("holds a sparse vector whose indices do not fit its size and its values")
    vector = np.zeros(size)
    vector[indices] = values
    return vector


def dense_bytes(column: Column) -> int:
    """What a column's sparse vectors will take once they are filled in, which decides the rows in a window."""
    if isinstance(column, pa.StructArray) and {field.name for field in column.type} == _KEYS:
        sizes = column.field("size")
        return 8 * (pc.sum(sizes).as_py() or 0) if pa.types.is_integer(sizes.type) else 0
    if isinstance(column, list) and is_vector(next((cell for cell in column if cell is not None), None)):
        return sum(8 * cell["size"] for cell in column if is_vector(cell) and isinstance(cell.get("size"), int))
    return 0
