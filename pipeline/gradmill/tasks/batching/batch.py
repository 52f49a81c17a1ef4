"""Batches, and the samples that they are cut from."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

TARGET = "_target"
LABELS = "_labels"  # for each position of a causal model's input, the token that follows, or IGNORED
DECODER_LABELS = "_decoder_labels"
REJECTED = "_rejected/"  # starts the keys of the second text of a preference pair
LENGTHS = "_lengths"  # for each padded key, the rows' own lengths. They stay on the host, wherever the batch goes.


class Batch(dict[str, Any]):
    """Tensors with one row for each sample. A key that is a number stands for a positional argument."""

    sample_ids = np.zeros(0)
    task_seed = 0

    @property
    def draw_seed(self) -> int | None:
        """Of the random numbers that the loss draws for the first sample."""
        if not len(self.sample_ids):
            return None
        return int.from_bytes(hashlib.sha256(f"{self.task_seed}:{self.sample_ids[0]}".encode()).digest()[:4])

    @property
    def row_count(self) -> int:
        return len(next(iter(self.values())))

    def select_rows(self, rows: Sequence[int]) -> "Batch":
        chosen = self._with_rows(list(rows))
        if len(self.sample_ids):
            chosen.sample_ids, chosen.task_seed = self.sample_ids[list(rows)], self.task_seed
        return chosen

    def _with_rows(self, rows: list[int]) -> "Batch":
        return Batch({key: _selected(value, rows) for key, value in self.items()})


class PaddedBatch(Batch):
    """Tokens padded on the right. Any selection of rows is padded only as far as its own longest."""

    def _with_rows(self, rows: list[int]) -> Batch:
        chosen = PaddedBatch({key: _selected(value, rows) for key, value in self.items() if key != LENGTHS})
        chosen[LENGTHS] = {key: lengths[rows] for key, lengths in self[LENGTHS].items()}
        for key, lengths in chosen[LENGTHS].items():
            chosen[key] = chosen[key][:, : int(lengths.max())]
        return chosen


@dataclass
class Fields:
    """What batches are made of: for each key, one array with all the rows, or a list with an entry for each."""

    values: dict[str, Any] = field(default_factory=dict)
    # The keys that hold tokens, and what fills them up. A row that lacks such a key has None there.
    padding: dict[str, int] = field(default_factory=dict)

    def kind(self, key: str, row: int) -> str:
        """`f` for floats, `i` for integers and booleans, `o` for what is no array."""
        dtype = getattr(self.values[key][row], "dtype", None)
        return "o" if dtype is None else "f" if dtype.kind in "fc" else "i"

    def token_keys(self, row: int) -> list[str]:
        return [key for key in self.padding if self.values[key][row] is not None]

    def batch(self, rows: list[int], dtypes: Mapping[str, torch.dtype], extra_padding: int = 0) -> Batch:
        """It may share its memory with these fields."""
        batch = PaddedBatch() if self.padding else Batch()
        lengths = {key: np.array([len(self.values[key][row]) for row in rows]) for key in self.token_keys(rows[0])}
        for key, values in self.values.items():
            if key in lengths:
                array = np.full((len(rows), lengths[key].max() + extra_padding), self.padding[key])
                for line, row in zip(array, rows):
                    line[: len(values[row])] = values[row]
            elif key in self.padding:
                continue
            elif isinstance(values, np.ndarray):
                array = values[_index(rows)]
            elif self.kind(key, rows[0]) == "o":
                batch[key] = [values[row] for row in rows]
                continue
            else:
                array = np.stack([values[row] for row in rows])
            batch[key] = _tensor(array, dtypes.get(key, torch.int64))
        if self.padding:
            batch[LENGTHS] = lengths
        return batch


def on_device(batch: Mapping[str, Any], device: torch.device, copy: bool = False) -> dict[str, Any]:
    """The batch as a loss function sees it."""
    columns = {key: value for key, value in batch.items() if key != LENGTHS}
    return dict(tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=copy), columns))


def _index(rows: list[int]) -> slice | list[int]:
    """Consecutive rows are a slice, which copies nothing."""
    return slice(rows[0], rows[-1] + 1) if rows == list(range(rows[0], rows[0] + len(rows))) else rows


def _selected(values: Any, rows: list[int]) -> Any:
    return values[_index(rows)] if isinstance(values, Tensor) else [values[row] for row in rows]


def _tensor(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    if array.dtype.kind == "c":
        dtype = torch.complex128 if dtype == torch.float64 else torch.complex64
    elif array.dtype.kind == "b" and dtype == torch.int64:
        dtype = torch.bool
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(dtype)
