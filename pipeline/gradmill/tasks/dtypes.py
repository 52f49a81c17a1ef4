"""The types that a batch's fields may have. A file does not say whether its integers count or index."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import torch

from gradmill.data.rows import InputRows
from gradmill.status import Status
from gradmill.tasks.batching.batch import Fields
from gradmill.tasks.batching.features import blocks

Dtypes = dict[str, torch.dtype]  # of the fields that are floats; the others are integers


def choices(fields: Fields, row: int, floats: Dtypes, targets: list[str]) -> Iterator[Dtypes]:
    """The types as stored first, then integers as floats, then whole floats as integers."""
    stored = {key: floats[key] for key in floats if fields.kind(key, row) == "f"}
    yield stored
    integers = [key for key in floats if fields.kind(key, row) == "i"]
    if len(integers) <= 4:
        subsets = [keys for size in range(len(integers)) for keys in combinations(integers, size + 1)]
    else:
        but_one = [*targets, *integers[-1:], *integers[:1]]
        subsets = [*(tuple(key for key in integers if key != kept) for kept in but_one), tuple(integers)]
    for keys in subsets:
        yield stored | {key: floats[key] for key in keys}
    # A column of integers becomes floats once it has a gap.
    whole = [key for key in stored if _is_whole(np.nan_to_num(fields.values[key][row])).all()][:4]
    for size in range(len(whole)):
        for keys in combinations(whole, size + 1):
            yield {key: dtype for key, dtype in stored.items() if key not in keys}


def reject_inexact(fields: Fields, rows: InputRows, keys: list[str]) -> None:
    """Gives a status to each row whose floats under these keys cannot become indices."""
    for key in keys:
        for start, block in blocks(fields.values[key]):
            for row in np.flatnonzero(~_is_whole(block).all(axis=tuple(range(1, block.ndim)))):
                fault = "an empty cell" if np.isnan(block[row]).any() else "a fraction"
                rows.reject(start + row, Status.BAD_INPUT, f"the row holds {fault} where the model takes an index")


def _is_whole(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.isfinite(values) & (values == np.floor(values.real)))
