"""Which samples share a batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from gradmill.tasks.batching.batch import DECODER_LABELS, REJECTED, Fields

_MOST_PADDING = 0.1  # of a batch's tokens
_TEXTS = ("input_ids", DECODER_LABELS, f"{REJECTED}input_ids")


@dataclass(frozen=True)
class Budget:
    tokens: int  # in a batch; the engine splits one further if memory is short
    free_padding: int  # tokens that cost less than another batch would

    @classmethod
    def of(cls, device: torch.device, weights: int) -> Self:
        """Starting a batch takes an accelerator a fixed time, in which a smaller model computes more tokens."""
        if device.type == "cpu":
            return cls(4096, 32)
        return cls(32768, min(max(2**40 // max(weights, 1), 256), 8192))


def groups(fields: Fields, rows: list[int], budget: Budget, may_pad: bool) -> Iterator[list[int]]:
    """Samples of one shape go together. Tokens are padded, so those of similar length do, the longest first."""
    uneven = {key: values for key, values in fields.values.items() if not isinstance(values, np.ndarray)}
    alike: dict[tuple[object, ...], list[int]] = {}
    if uneven:
        for row in rows:
            padded = fields.token_keys(row) if may_pad and has_mask(fields, row) else ()
            shapes = (key if key in padded else getattr(values[row], "shape", None) for key, values in uneven.items())
            alike.setdefault(tuple(shapes), []).append(row)
    elif rows:
        alike[()] = rows
    for group in alike.values():
        yield from _by_length(fields, group, budget) if fields.padding else [group]


def has_mask(fields: Fields, row: int) -> bool:
    """Packed documents have none, so nothing would hide their padding."""
    return "attention_mask" in fields.token_keys(row)


def _by_length(fields: Fields, rows: list[int], budget: Budget) -> Iterator[list[int]]:
    texts = [fields.values[key] for key in _TEXTS if key in fields.values]
    lengths = {row: [len(text[row]) for text in texts] for row in rows}
    batch: list[int] = []
    longest, real = [0] * len(texts), 0
    for row in sorted(rows, key=lambda row: -sum(lengths[row])):
        grown = list(map(max, longest, lengths[row]))
        tokens = sum(grown) * (len(batch) + 1)
        padding = tokens - real - sum(lengths[row])
        if batch and (tokens > budget.tokens or padding > _MOST_PADDING * tokens + budget.free_padding):
            yield batch
            batch, grown, real = [], lengths[row], 0
        batch.append(row)
        longest, real = grown, real + sum(lengths[row])
    yield batch
