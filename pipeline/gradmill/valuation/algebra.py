"""A worker's linear algebra, on blocks of gradients that have one sample in each row."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

# The moment is symmetric and its factor triangular. Working in panels skips the half that is known.
PANEL = 256


def row_norms(rows: Tensor) -> Tensor:
    """In float64. The squares of a well-fitted sample's gradient vanish in float32, so such rows are done again."""
    norms = torch.linalg.vector_norm(rows, dim=1).double()
    extreme = (norms < 1e-12) | norms.isinf()
    norms[extreme] = torch.linalg.vector_norm(rows[extreme].double(), dim=1)
    return norms


def divide_rows(rows: Tensor, divisors: Tensor) -> Tensor:
    """A row whose divisor is zero is a row of zeros, and stays one."""
    return rows / divisors.to(rows.dtype).masked_fill(divisors == 0, 1)[:, None]


def add_moment(total: Tensor, rows: Tensor) -> None:
    """Adds rows.T @ rows to the lower triangle of `total`. What lies above the diagonal is left undefined."""
    for start, stop in _panels(len(total)):
        total[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])


def whitened_squares(rows: Tensor, whitener: Tensor) -> Tensor:
    """The squared length of whitener @ row, for each row. The whitener is lower-triangular."""
    total = rows.new_zeros(len(rows), dtype=torch.float64)
    for start, stop in _panels(len(whitener)):
        total += row_norms(rows[:, :stop] @ whitener[start:stop, :stop].T).square()
    return total


def precondition(rows: Tensor, whitener: Tensor) -> Tensor:
    return rows @ whitener.T @ whitener


class Fold:
    """A count sketch: every column is added, with a random sign, to one of `width` equally loaded columns."""

    def __init__(self, columns: int, width: int, device: str) -> None:
        # RandomState's stream is frozen, so every worker and release folds alike.
        random = np.random.RandomState(0)
        self.width = width
        self.targets = torch.from_numpy(random.permutation(columns) % width).to(device)
        self.signs = torch.from_numpy(random.randint(2, size=columns, dtype=np.int8) * 2 - 1).to(device)

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(rows), self.width).scatter_add_(1, self.targets.expand_as(rows), rows * self.signs)


def _panels(width: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + PANEL, width)) for start in range(0, width, PANEL))
