"""Tokens that were saved as ids, with the columns that hold one entry for each of them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradmill.data.columns.numbers import to_numbers
from gradmill.data.columns.optional import LOSS_MASKS
from gradmill.spec import IGNORED
from gradmill.tasks.batching.batch import LABELS, TARGET

Tokens = dict[str, np.ndarray]  # one sample's `input_ids`, and arrays of the same length


def is_text(value: Any) -> bool:
    return isinstance(value, str | int | float)  # a number alone is an answer, not a token id


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else hasattr(value, "__len__") and not len(value)


def is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def as_ids(value: Any, fault: str = "the cell is not text, chat messages or a list of token ids") -> np.ndarray:
    numbers = to_numbers([value])
    ids = np.atleast_1d(np.squeeze(numbers.values[0]))
    if numbers.faults or ids.ndim != 1 or (ids.dtype.kind == "f" and (ids != np.floor(ids)).any()):
        raise ValueError(f"{fault}: {str(value)[:40]}")
    return ids.astype(np.int64)


def aligned(ids: np.ndarray, row: Mapping[str, Any], with_labels: bool) -> Tokens:
    """The ids and what the row holds for each, without the padding that they were saved with, on either side."""

    def column(name: str, key: str | None = None) -> np.ndarray:
        values = as_ids(row[key or name], f"`{name}` is not a list of whole numbers")
        if len(values) != len(ids):
            raise ValueError(f"`{name}` has {len(values)} entries, and needs one for each of {len(ids)} tokens")
        return values

    def mask(name: str) -> np.ndarray:
        if ((values := column(name)) != values.astype(bool)).any():
            raise ValueError(f"`{name}` can hold only 0 and 1; position_ids mark packed documents")
        return values.astype(bool)

    tokens = {"input_ids": ids} | {name: column(name) for name in ("token_type_ids", "position_ids") if name in row}
    if "seq_lengths" in row and "position_ids" not in row:
        lengths = as_ids(row["seq_lengths"], "`seq_lengths` is not a list of whole numbers")
        if lengths.sum() != len(ids) or (lengths < 0).any():
            raise ValueError(f"`seq_lengths` do not add up to the {len(ids)} tokens")
        tokens["position_ids"] = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
    if TARGET in row:
        tokens[TARGET] = column("the target", TARGET)
    if with_labels:
        tokens[LABELS] = column("labels") if "labels" in row else ids
        for name in LOSS_MASKS:
            if name in row:
                tokens[LABELS] = np.where(mask(name), tokens[LABELS], IGNORED)
    if "attention_mask" not in row:
        return tokens
    real = mask("attention_mask")
    return {key: values[real] for key, values in tokens.items()}


def extended(tokens: Tokens, ids: np.ndarray) -> Tokens:
    """With more tokens at the end, which count towards the loss."""
    added = {"input_ids": ids, LABELS: ids}
    for key in tokens.keys() - added.keys():
        last = tokens[key][-1] if len(tokens[key]) else 0
        added[key] = last + np.arange(1, len(ids) + 1) if key == "position_ids" else np.full(len(ids), last)
    return {key: np.concatenate([values, added[key]]) for key, values in tokens.items()}


def is_packed(tokens: Tokens) -> bool:
    """Whether the positions restart, which marks several documents in one row."""
    return "position_ids" in tokens and bool((np.diff(tokens["position_ids"]) != 1).any())
