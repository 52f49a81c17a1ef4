"""What only running the model on a sample can tell: the types that it takes, and whether padding changes it."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradmill.engine.results import Losses
from gradmill.tasks.batching.batch import Fields

Run = Callable[[Mapping[str, Any]], Losses]
Dtypes = dict[str, torch.dtype]

_PADDING_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}


def dtype_choices(fields: Fields, row: int, floats: Dtypes, last: list[str]) -> Iterator[Dtypes]:
    """Types as stored first. Then integers as floats, since a file does not say whether they count or index."""
    stored = {key: floats[key] for key in floats if fields.kind(key, row) == "f"}
    yield stored
    integers = [key for key in floats if fields.kind(key, row) == "i"]
    if len(integers) <= 4:
        subsets = [keys for size in range(len(integers)) for keys in combinations(integers, size + 1)]
    else:
        but_one = [*last, *integers[-1:], *integers[:1]]
        subsets = [*(tuple(key for key in integers if key != kept) for kept in but_one), tuple(integers)]
    for keys in subsets:
        yield stored | {key: floats[key] for key in keys}
    for key in list(stored)[:4]:  # pandas saves a column of integers as floats once it has a gap
        if all(is_whole(value) for value in fields.values[key]):
            yield {other: dtype for other, dtype in stored.items() if other != key}


def is_whole(value: np.ndarray) -> bool:
    return bool(((value == np.floor(value)) | np.isnan(value)).all())


def are_probabilities(output: Tensor) -> bool:
    return output.ndim == 2 and bool((output >= 0).all() and ((output.sum(1) - 1).abs() < 1e-4).all())


def check_backward(losses: Losses, model: nn.Module) -> None:
    """Some losses take an integer target in their forward pass, and raise only in the backward pass."""
    last = [parameter for parameter in model.parameters() if parameter.requires_grad][-1:]
    if last and losses.per_sample.requires_grad:
        try:
            torch.autograd.grad(losses.per_sample.sum(), last, allow_unused=True)
        except RuntimeError as error:
            if "dtype" in str(error):
                raise


def ignores_padding(run: Run, fields: Fields, row: int, dtypes: Dtypes, precision: torch.dtype) -> bool:
    alone, padded = (_evidence(run(fields.batch([row], dtypes, extra_padding=extra))) for extra in (0, 5))
    tolerance = _PADDING_TOLERANCE.get(precision, 0.05)
    return alone.shape == padded.shape and bool((alone - padded).norm() <= tolerance * alone.norm())


def _evidence(losses: Losses) -> Tensor:
    if losses.output is not None:
        return losses.output
    return losses.per_sample if losses.tokens is None else losses.tokens[losses.token_mask]
