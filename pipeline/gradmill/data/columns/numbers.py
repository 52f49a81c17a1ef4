"""Cells of any kind as numbers, with the rows that are none picked out."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.columns import vectors
from gradmill.data.rows import DEEPEST, Column, cells, is_too_deep

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-"})
_NUMBER = re.compile(r"[-+]?((\d++\.?\d*+|\.\d++)(e[-+]?\d+)?|inf|infinity)")
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


@dataclass
class Numbers:
    """One array with a row for each sample or, where their shapes differ, a list of arrays."""

    values: np.ndarray | list[np.ndarray]
    faults: dict[int, str] = field(default_factory=dict)  # rows that hold a stand-in, and why


def to_numbers(column: Column, empty_as_nan: bool = False, convert: Callable[[Any], Any] | None = None) -> Numbers:
    """`convert` looks at each filled cell first, and raises ValueError for one that it cannot take."""
    if convert is None and (dense := _dense(column)) is not None:
        return Numbers(dense)
    values: list[Any] = []
    faults = {}
    for row, cell in enumerate(cells(column)):
        try:
            filled = convert is not None and cell is not None and not (isinstance(cell, str) and not cell.strip())
            values.append(_array(convert(cell) if convert and filled else cell, empty_as_nan))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            values.append(None)
            faults[row] = str(error)
    _shape_empty_lists(values)
    stand_in = np.zeros_like(next((value for value in values if value is not None), np.int64(0)))
    values = [stand_in if value is None else value for value in values]
    same = all(value.shape == stand_in.shape for value in values)
    return Numbers(np.stack(values) if same and values else values, faults)


def _shape_empty_lists(values: list[Any]) -> None:
    """`[]` has no type and one axis. Beside lists of boxes, it is no boxes of four numbers."""
    example = next((value for value in values if value is not None and value.size and value.ndim), None)
    if example is None:
        return
    for row, value in enumerate(values):
        if value is not None and value.shape == (0,):
            values[row] = example[:0]


def parse(text: str) -> Any:
    """The number, or list of numbers, that a cell spells; None for an empty one."""
    word = text.strip().lower().replace("−", "-")
    if word in MISSING:
        return None
    if word in ("true", "false"):
        return int(word == "true")
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() and len(word) < 19 else float(word)
    items = word.removeprefix("[").removesuffix("]").split()
    if (word.startswith("[") or len(items) > 3) and all(map(_NUMBER.fullmatch, items)):
        return list(map(parse, items))
    if word.startswith("["):
        with suppress(ValueError, RecursionError):
            if not is_too_deep(nested := json.loads(text)):
                return nested
    raise ValueError(f"holds {text[:40]!r}, which is not a number")


def is_number(text: str) -> bool:
    try:
        return parse(text) is not None
    except ValueError:
        return False


def from_tensor(tensor: Any) -> np.ndarray:
    """NumPy has no bfloat16, and no sparse arrays."""
    tensor = tensor.detach().cpu().to_dense()
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()


def _array(cell: Any, empty_as_nan: bool) -> np.ndarray:
    if isinstance(cell, str):
        cell = parse(cell)
    elif hasattr(cell, "detach") and hasattr(cell, "dtype"):
        cell = from_tensor(cell)
    elif vectors.is_vector(cell):
        cell = vectors.dense(cell)
    try:
        array = np.asarray(float(cell) if isinstance(cell, Decimal) else cell)
    except ValueError:
        raise ValueError("holds lists of different lengths") from None
    except (LookupError, RuntimeError):  # an object with a length, but no numbered items
        raise ValueError(f"holds a {type(cell).__name__}, which is not a number") from None
    if array.ndim > DEEPEST // 2:
        raise ValueError(f"holds lists that are nested {array.ndim} deep")
    if array.dtype.kind in "biufc":
        return array
    if cell is None:
        if empty_as_nan:
            return np.asarray(np.nan)
        raise ValueError("is empty")
    if not isinstance(cell, list | tuple | np.ndarray) or not array.ndim:
        raise ValueError(f"holds a {type(cell).__name__}, which is not a number")
    return np.stack([_array(item, empty_as_nan) for item in cell])


def _dense(column: Column) -> np.ndarray | None:
    """The whole column at once, if it is regular and has no gaps."""
    if isinstance(column, np.ndarray):
        return column if column.dtype.kind in "biufc" else None
    if isinstance(column, list):
        if set(map(type, column)) <= {int, float} and (array := np.asarray(column)).dtype.kind in "if":
            return array
        return None
    shape = [len(column)]
    while isinstance(column, _LISTS) and len(column) and not column.null_count:
        shortest, longest = pc.min_max(pc.list_value_length(column)).as_py().values()
        if shortest != longest:
            return None
        shape.append(longest)
        column = column.flatten()
    if column.null_count:
        return None
    if pa.types.is_string(column.type):
        return None if (spelled := _spelled(column)) is None else spelled.reshape(shape)
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type) or pa.types.is_boolean(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False)).reshape(shape)
    return None


def _spelled(column: pa.Array) -> np.ndarray | None:
    try:
        floats = np.asarray(column.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        return None
    if np.isnan(floats).any():
        return None
    if (floats == np.floor(floats)).all():
        try:
            return np.asarray(column.cast(pa.int64()).to_numpy())
        except pa.ArrowInvalid:
            pass
    return floats
