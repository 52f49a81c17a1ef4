"""Batches, and the samples that they are cut from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradmill.spec import IGNORED

TARGET = "_target"
LABELS = "_labels"  # for each position of a causal model's input, the token that follows, or IGNORED
DECODER_LABELS = "_decoder_labels"
TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids", LABELS)


class Batch(dict[str, Any]):
    """Tensors with one row for each sample. A key that is a number stands for a positional argument."""

    @property
    def row_count(self) -> int:
        return len(next(iter(self.values())))

    def select_rows(self, rows: Sequence[int]) -> "Batch":
        rows = list(rows)
        run = slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[0] + len(rows))) else rows
        return type(self)(
            {key: value[run] if isinstance(value, Tensor) else [value[r] for r in rows] for key, value in self.items()}
        )


class PaddedBatch(Batch):
    """Tokens padded on the right. Any selection of rows is padded only as far as its own longest."""

    def select_rows(self, rows: Sequence[int]) -> Batch:
        chosen = super().select_rows(rows)
        length = int(chosen["attention_mask"].sum(1).max())
        chosen.update({key: chosen[key][:, :length] for key in TOKEN_KEYS if key in chosen})
        if DECODER_LABELS in chosen:
            length = int((chosen[DECODER_LABELS] != IGNORED).any(0).nonzero().max()) + 1
            chosen[DECODER_LABELS] = chosen[DECODER_LABELS][:, :length]
        return chosen


@dataclass
class Fields:
    """What batches are made of: for each key, one array with all the rows, or a list with an entry for each."""

    values: dict[str, Any] = field(default_factory=dict)
    padding: dict[str, int] = field(default_factory=dict)  # the keys that hold tokens, and what fills them up

    def kind(self, key: str, row: int) -> str:
        """`f` for floats, `i` for integers and booleans, `o` for what is no array."""
        dtype = getattr(self.values[key][row], "dtype", None)
        return "o" if dtype is None else "f" if dtype.kind in "fc" else "i"

    def batch(self, rows: list[int], dtypes: Mapping[str, torch.dtype], extra_padding: int = 0) -> Batch:
        batch = PaddedBatch() if self.padding else Batch()
        for key, values in self.values.items():
            if key in self.padding:
                array = np.full((len(rows), max(len(values[row]) for row in rows) + extra_padding), self.padding[key])
                for line, row in zip(array, rows):
                    line[: len(values[row])] = values[row]
            elif isinstance(values, np.ndarray):
                array = values if rows == list(range(len(values))) else values[rows]
            elif self.kind(key, rows[0]) == "o":
                batch[key] = [values[row] for row in rows]
                continue
            else:
                array = np.stack([values[row] for row in rows])
            batch[key] = _tensor(array, dtypes.get(key, torch.int64))
        return batch


def on_device(batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """Copies, since a model may change its input in place, and trials run the same rows again."""
    return {key: value.to(device, copy=True) if isinstance(value, Tensor) else value for key, value in batch.items()}


def _tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    if array.dtype.kind == "c":
        dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
    elif array.dtype.kind == "b" and dtype == torch.int64:
        dtype = torch.bool
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(dtype)
