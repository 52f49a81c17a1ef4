"""A worker's part in `ask`: one question's scores for a range of training rows, and their tokens' shares."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gradmill.engine.reduce.matrices import matrix_shape, rotated, rotated_back
from gradmill.engine.reduce.projection import Projection
from gradmill.engine.reduce.query_dots import QueryDots
from gradmill.errors import Refusal
from gradmill.extraction.compute import RowMaker
from gradmill.extraction.preconditioning import load_rescalings
from gradmill.extraction.setup import Setup
from gradmill.stages.worker import Worker
from gradmill.status import Status
from gradmill.store.curvature import CurvatureFolder
from gradmill.valuation import algebra
from gradmill.valuation.methods.replay import Replay
from gradmill.valuation.methods.token_shares import TokenShares, token_shares


@dataclass(frozen=True)
class Asked:
    """One checkpoint's part of a question."""

    train: Setup
    question: Setup
    weights: str  # their fingerprint
    curvature: str | None = None  # the folder, where the scores come from the model or the rows were whitened
    damping: float = 0.0  # of that curvature
    is_cosine: bool = False
    whitener: np.ndarray | None = None  # of the stored rows' second moment, for influence and trak


@dataclass(frozen=True)
class AskedRows:
    positions: np.ndarray  # in the training run; they ascend
    wants_tokens: bool = False

    @property
    def rows(self) -> int:
        return len(self.positions)

    def __str__(self) -> str:
        return f"rows {self.positions[0]:,} to {self.positions[-1]:,}"


class _Answering:
    def __init__(self, asked: Asked, worker: Worker) -> None:
        self._asked, self._worker = asked, worker
        self._question = _row_of(asked.question, worker)
        self._replay = Replay(asked.train, asked.weights, worker)
        self._layout = self._replay.layout

    def __call__(self, item: AskedRows) -> np.ndarray | list[TokenShares]:
        if not item.wants_tokens:
            return self._scores(item.positions)
        found = {}
        for places, sample in self._replay.batches(item.positions, most=1):
            shares = token_shares(self._replay.task, self._layout, sample, self._direction)
            shares.shares *= self._scale(int(item.positions[places[0]]))
            found[int(places[0])] = shares
            self._worker.progress(1)
        return [found[place] for place in range(item.rows)]

    @cached_property
    def _direction(self) -> list[Tensor]:
        """The vector whose dot product with a plain training gradient is its score, a parameter at a time."""
        raise NotImplementedError

    def _scores(self, positions: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _scale(self, position: int) -> float:
        return 1.0

    def _matrices(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([entry.size for entry in self._layout])
        return [
            part.view(matrix_shape(parameter.shape)).to(parameter.device, self._layout.dtype)
            for part, parameter in zip(parts, self._layout.parameters)
        ]

    def _shaped(self, matrices: list[Tensor]) -> list[Tensor]:
        return [matrix.reshape(entry.shape) for matrix, entry in zip(matrices, self._layout)]


class ModelAnswers(_Answering):
    """For `kronecker`. The question is rotated back, so the training gradients need no rotating."""

    def __init__(self, asked: Asked, worker: Worker) -> None:
        super().__init__(asked, worker)
        dots = QueryDots(self._layout, 1)
        dots.directions = [part.reshape(1, *matrix_shape(part.shape)) for part in self._direction]
        has_cap = worker.memory is not None and worker.device == "cpu"
        self._engine = self._replay.engine(dots, (worker.memory or 0) // 4 if has_cap else None)
        self.shrink = self._engine.shrink

    @cached_property
    def _direction(self) -> list[Tensor]:
        inverses = load_rescalings(CurvatureFolder(str(self._asked.curvature)), self._layout, self._asked.damping, 1)
        found = []
        for matrix, inverse in zip(self._matrices(self._question), inverses):
            in_bases = rotated(matrix, inverse.bases)
            assert isinstance(in_bases, Tensor)
            found.append(rotated_back(in_bases * inverse.factors, inverse.bases))
        return self._shaped(found)

    def _scores(self, positions: np.ndarray) -> np.ndarray:
        scores = np.zeros(len(positions))
        for places, batch in self._replay.batches(positions):
            rows = self._replay.compute(self._engine, positions[places], batch).gradient
            assert rows is not None
            scores[places] = rows[:, 1].cpu().numpy()
            self._worker.progress(len(places))
        return scores


class StoredAnswers(_Answering):
    """For the methods that score stored rows."""

    @cached_property
    def _row(self) -> Tensor:
        """Its dot product with a stored row is that row's score, but for a cosine's division by the row's norm."""
        row, whitener = self._question[None], self._asked.whitener
        if self._asked.is_cosine:
            return algebra.divide_rows(row, algebra.row_norms(row))[0]
        if whitener is None:
            return row[0]
        matrix = torch.tensor(whitener)
        if row.shape[1] == len(whitener):
            return algebra.precondition(row.to(matrix.dtype), matrix)[0]
        fold = algebra.Fold(row.shape[1], len(whitener), "cpu")
        return algebra.precondition(fold(row).to(matrix.dtype), matrix)[0, fold.targets] * fold.signs

    @cached_property
    def _direction(self) -> list[Tensor]:
        """Undoes each linear step from a gradient to a row, by its transpose."""
        layout, sketch = self._layout, self._asked.train.config.gradient.spec.sketch
        flat = self._row
        if sketch:
            stored = self._replay.run.layout
            projections = (Projection(sketch, entry.name, entry.shape, flat.dtype, flat.device) for entry in stored)
            flat = torch.cat([_unsketched(flat, projection) for projection in projections])
        matrices = self._matrices(flat)
        if self._asked.curvature:
            whiteners = load_rescalings(CurvatureFolder(self._asked.curvature), layout, self._asked.damping, 0.5)
            matrices = [rotated_back(matrix * each.factors, each.bases) for matrix, each in zip(matrices, whiteners)]
        return self._shaped(matrices)

    def _scores(self, positions: np.ndarray) -> np.ndarray:
        first, scores = int(positions[0]), []
        for _, valid, matrix in self._replay.run.gradient_rows(first, int(positions[-1]) + 1):
            rows = torch.from_numpy(matrix)
            if self._asked.is_cosine:
                rows = algebra.divide_rows(rows, algebra.row_norms(rows))
            found = np.full(len(valid), np.nan)
            found[valid] = (rows.to(self._row.dtype) @ self._row).numpy()
            scores.append(found)
            self._worker.progress(len(rows))
        return np.concatenate(scores)[positions - first]

    def _scale(self, position: int) -> float:
        if not self._asked.is_cosine:
            return 1.0
        _, _, row = next(self._replay.run.gradient_rows(position, position + 1))
        return 1 / (float(algebra.row_norms(torch.from_numpy(row))) or 1.0)


def _row_of(question: Setup, worker: Worker) -> Tensor:
    maker = RowMaker(question, worker)
    buffer = maker.buffer(1)
    rows = maker(maker.source.head(1), buffer)
    if rows.status[0] != Status.OK:
        raise Refusal(f"The question has no gradient: {rows.error[0]}")
    return buffer[0]


def _unsketched(sketch: Tensor, projection: Projection) -> Tensor:
    """The transpose of one parameter's projection, applied to a sketch."""
    rows, columns = torch.arange(len(projection.row_signs)), torch.arange(projection.width)
    places = (projection.shift + rows[:, None] * projection.pitch + columns) % projection.dim
    return (sketch[places] * projection.row_signs[:, None] * projection.column_signs).flatten()
