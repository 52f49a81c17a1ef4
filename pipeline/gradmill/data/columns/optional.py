"""Columns that a task reads if the data has them, such as a chat's `tools`."""

from collections.abc import Iterable, Mapping
from typing import Any

from gradmill.data.columns.names import plain
from gradmill.data.config import Needs, columns_of
from gradmill.data.rows import Column, from_samples

# Columns that change a model's loss, and so are read whenever the data has them.
CHAT_COLUMNS = ("tools", "documents", "chat_template_kwargs")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_COLUMNS = ("attention_mask", "token_type_ids", "position_ids", "seq_lengths", "labels", *LOSS_MASKS)
UNSUPPORTED_COLUMNS = (
    "shift_labels",
    "decoder_input_ids",
    "decoder_attention_mask",
    "global_attention_mask",
    "bbox",
    "pixel_values",
)
OPTIONAL_COLUMNS = (*CHAT_COLUMNS, *TOKEN_COLUMNS, *UNSUPPORTED_COLUMNS)


def with_optional(columns: list[str], needs: Needs, input_: Any, headers: Iterable[list[str]]) -> list[str]:
    """`columns`, and the optional ones that any file has. A file without one gives empty cells."""
    if not needs.optional or (not isinstance(input_, Mapping) and len(columns_of(input_)) > 2):
        return columns
    wanted = set(needs.optional) - set(map(plain, columns))
    found = {plain(name): name for names in headers for name in names if plain(name) in wanted}
    if found.keys() <= {"input_ids"}:  # it only tells whether the others describe the input
        return columns
    return [*columns, *found.values()]


def late_columns(samples: list[Mapping[str, Any]], known: list[str]) -> dict[str, Column]:
    """Records need not all have the same keys, and the `known` ones are only those of the first few."""
    present = set().union(*samples)
    return from_samples(samples, [name for name in OPTIONAL_COLUMNS if name in present and name not in known])
