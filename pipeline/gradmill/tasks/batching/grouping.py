"""Which samples share a batch."""

from collections.abc import Iterator

import numpy as np

from gradmill.tasks.batching.batch import DECODER_LABELS, Fields

_MOST_PADDING = 0.1  # of a batch's tokens
_FREE_PADDING = 32  # tokens that cost less than another batch would


def groups(fields: Fields, rows: list[int], token_budget: int, may_pad: bool) -> Iterator[list[int]]:
    """Samples of one shape go together. Tokens are padded, so those of similar length do, the longest first."""
    uneven = [
        values
        for key, values in fields.values.items()
        if not isinstance(values, np.ndarray) and not (may_pad and key in fields.padding)
    ]
    alike: dict[tuple[object, ...], list[int]] = {} if uneven else {(): rows}
    for row in rows if uneven else ():
        alike.setdefault(tuple(getattr(values[row], "shape", None) for values in uneven), []).append(row)
    for group in filter(None, alike.values()):
        yield from _by_length(fields, group, token_budget) if fields.padding else [group]


def _by_length(fields: Fields, rows: list[int], budget: int) -> Iterator[list[int]]:
    sides = [fields.values[key] for key in ("input_ids", DECODER_LABELS) if key in fields.values]
    lengths = {row: [len(side[row]) for side in sides] for row in rows}
    batch: list[int] = []
    longest, real = [0] * len(sides), 0
    for row in sorted(rows, key=lambda row: -sum(lengths[row])):
        grown = list(map(max, longest, lengths[row]))
        padded = sum(grown) * (len(batch) + 1)
        if batch and (padded > budget or padded - real - sum(lengths[row]) > _MOST_PADDING * padded + _FREE_PADDING):
            yield batch
            batch, grown, real = [], lengths[row], 0
        batch.append(row)
        longest, real = grown, real + sum(lengths[row])
    yield batch
