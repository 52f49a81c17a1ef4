"""The linear algebra of scoring, on blocks of gradients that have one sample in each row."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gradmill.errors import RunFailed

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


def whitener(moment: Tensor, damping: float) -> tuple[Tensor, float]:
    """The lower-triangular W with W.T @ W = inverse(moment + ridge), and that ridge. Overwrites `moment`."""
    mean_eigenvalue = float(moment.diagonal().double().mean())
    if mean_eigenvalue == 0:
        raise RunFailed(
            "The training gradients are all zero, or too small to square in float32, so they have no second moment. "
            "Check gradient.params, or extract with output.dtype=float64."
        )
    moment.div_(mean_eigenvalue).diagonal().add_(damping)
    factor, failed = torch.linalg.cholesky_ex(moment)
    if failed or not factor.diagonal().isfinite().all():
        raise RunFailed(
            f"The second moment cannot be inverted with a damping of {damping:g}. Raise damping; or, if the "
            "gradients are too large to square in float32, extract with output.dtype=float64."
        )
    inverse = moment.zero_()
    for start, stop in _panels(len(factor), 4 * PANEL):
        identity = torch.eye(len(factor) - start, stop - start, dtype=factor.dtype, device=factor.device)
        inverse[start:, start:stop] = torch.linalg.solve_triangular(factor[start:, start:], identity, upper=False)
    return inverse.mul_(mean_eigenvalue**-0.5), damping * mean_eigenvalue


def whitened_squares(rows: Tensor, whitener: Tensor) -> Tensor:
    """The squared length of whitener @ row, for each row."""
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


class Leaders:
    """The k largest scores so far for each query, best first, and the training rows that have them."""

    def __init__(self, k: int) -> None:
        self.k = k
        self._scores: list[Tensor] = []
        self._rows: list[Tensor] = []

    def add(self, scores: Tensor, rows: Tensor) -> None:
        """`scores` is [queries, n]; `rows` is that too, or [n]."""
        best, where = scores.topk(min(self.k, scores.shape[1]), dim=1, sorted=False)
        self._scores.append(best)
        self._rows.append(rows.expand_as(scores).gather(1, where))
        if sum(block.shape[1] for block in self._scores) > 4 * self.k:
            self.result()

    def result(self) -> tuple[Tensor, Tensor]:
        scores, rows = torch.cat(self._scores, dim=1), torch.cat(self._rows, dim=1)
        best, where = scores.topk(min(self.k, scores.shape[1]), dim=1)
        self._scores, self._rows = [best], [rows.gather(1, where)]
        return best, self._rows[0]


def _panels(width: int, size: int = PANEL) -> Iterator[tuple[int, int]]:
    return ((start, min(start + size, width)) for start in range(0, width, size))
