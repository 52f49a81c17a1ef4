"""One sample as a person would want to see it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradmill.data.columns import images
from gradmill.data.columns.numbers import to_numbers
from gradmill.data.config import DataConfig, columns_of
from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows, cells, is_sequence


def preview(row: InputRows, config: DataConfig, facts: Facts, decode: Callable[[Any], Any]) -> Any:
    """Text, a PIL image or an array; None if the row cannot be read."""
    aside = set(columns_of([config.id, config.target, config.keep]))
    names = [name for name in columns_of(facts.input or config.input) if name in row.columns]
    names = facts.images or names or [name for name in row.columns if name not in aside]
    values = [cells(row.columns[name])[0] for name in names]
    if row.problems or not values:
        return None
    try:
        if facts.images or images.is_image(values[0]):
            return decode(values[0])
    except ValueError:
        return None
    if len(names) > 1 and not config.shape and not any(map(is_sequence, values)):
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
        return array.reshape(config.shape or array.shape)
    except ValueError:
        return array


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        return "\n".join(": ".join(map(str, reversed(dict(sorted(turn.items())).values()))) for turn in value)
    return str(value)
