"""Scores training rows against queries under one checkpoint's curvature, on a worker. It stores no gradient."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gradmill.engine.devices import free_memory
from gradmill.engine.layout import Layout
from gradmill.engine.reduce.precondition import PreconditionedRows
from gradmill.engine.reduce.query_dots import QueryDots
from gradmill.errors import SampleTooLarge
from gradmill.extraction.preconditioning import load_rescalings
from gradmill.extraction.setup import Setup
from gradmill.extraction.sizes import model_bytes
from gradmill.spec import GradientSpec
from gradmill.stages.worker import Worker
from gradmill.store.curvature import CurvatureFolder
from gradmill.valuation.methods.fit_passes import curvature_bytes
from gradmill.valuation.methods.replay import Replay

_DIRECTIONS_SHARE, _CHUNK_SHARE = 0.55, 0.25  # of the memory that the model and its curvature leave
_STAGED_BYTES = 64 << 20  # of the queries' gradients on their way into a block


@dataclass(frozen=True)
class FittedModel:
    """One checkpoint's finished runs, and its curvature."""

    train: Setup
    query: Setup | None
    weights: str  # their fingerprint
    curvature: str  # the folder
    fingerprint: str  # of the curvature
    footprint: int  # the least bytes for the model, the curvature, one direction and the work


def block_size_on(train: Setup, worker: Worker) -> int:
    """How many directions would fit on this worker, before the curvature is loaded."""
    model, spec = train.model_on(worker).module, train.config.gradient.spec
    layout = Layout.select(model, spec.params, spec.exclude, spec.last)
    return _directions_that_fit(_spare_memory(worker, model, layout), layout)


def _spare_memory(worker: Worker, model: nn.Module, layout: Layout) -> int:
    """What the model and its curvature will leave. The model is loaded already."""
    spare = free_memory(layout.device)
    if worker.device == "cpu":
        spare = spare // 2 if worker.memory is None else worker.memory - model_bytes(model)
    return max(spare - sum(curvature_bytes([entry.shape for entry in layout], layout.dtype.itemsize)), 0)


def _directions_that_fit(spare_bytes: int, layout: Layout) -> int:
    """Two more gradients pass through: a query's on its way in, and the audit's."""
    gradient_bytes = layout.width * layout.dtype.itemsize
    return max(int(_DIRECTIONS_SHARE * (spare_bytes - 2 * gradient_bytes)) // gradient_bytes, 1)


class KroneckerScorer:
    """A direction is the sum of some queries' gradients, rotated into the bases and divided by the damped moment.

    Each takes as much memory as a gradient, so the training rows are run once for each block of directions that fits.
    """

    def __init__(self, fitted: FittedModel, damping: float, most_directions: int, worker: Worker) -> None:
        self._worker = worker
        self._train = Replay(fitted.train, fitted.weights, worker)
        self._layout = layout = self._train.layout
        spare = _spare_memory(worker, self._train.task.model, layout)
        rescalings = load_rescalings(CurvatureFolder(fitted.curvature), layout, damping, power=1)
        self._inverses = [each.factors for each in rescalings]
        bases = [each.bases for each in rescalings]

        self._gradient_bytes = layout.width * layout.dtype.itemsize
        self.block_size = max(min(_directions_that_fit(spare, layout), most_directions), 1)
        memory = max(int(_CHUNK_SHARE * spare), 1 << 24) if worker.device == "cpu" else None

        self._dots = QueryDots(layout, self.block_size, bases)
        self._engines = [self._train.engine(self._dots, memory)]
        self._aimed_at: bytes | None = None
        if fitted.query is not None:
            self._queries = Replay(fitted.query, fitted.weights, worker)
            rows = PreconditionedRows(self._queries.layout, GradientSpec.of("full"), rescalings)
            self._engines.append(self._queries.engine(rows, memory))

    def shrink(self) -> None:
        self._halve_blocks()
        for engine in self._engines:
            engine.shrink()

    def scores(
        self, positions: np.ndarray, queries: np.ndarray, directions: np.ndarray, with_own: bool, share: float
    ) -> tuple[Tensor, Tensor]:
        """The self-influences [rows], if asked for, and the scores [directions, rows], both on the host.

        `positions` and `queries` ascend, in their runs. `directions` says which direction each query belongs to.
        `share` is how much of a row's whole work this is, for the progress bar.
        """
        count = int(directions.max(initial=-1)) + 1
        own = torch.zeros(len(positions), dtype=self._layout.dtype)
        scores = torch.zeros(count, len(positions), dtype=self._layout.dtype)
        first, is_done = 0, not len(positions)
        while not is_done:
            blocks_left = max(-(-(count - first) // self.block_size), 1)
            last = first + -(-(count - first) // blocks_left)  # even blocks need less memory, in as many passes
            chosen = (directions >= first) & (directions < last)
            try:
                self._aim(queries[chosen], directions[chosen] - first)
                part = share * (last - first) / count if count else share
                self._score(positions, own if with_own and not first else None, scores[first:last], part)
            except SampleTooLarge:
                if last - first <= 1:
                    raise
                self._halve_blocks()
                continue
            first, is_done = last, last == count
        return own, scores

    def _halve_blocks(self) -> None:
        self.block_size = max(self.block_size // 2, 1)
        self._dots.forget_directions()
        self._aimed_at = None

    def _aim(self, queries: np.ndarray, directions: np.ndarray) -> None:
        """The last block stays, so queries that fit in one are computed once for each worker."""
        if (key := queries.tobytes() + directions.tobytes()) == self._aimed_at:
            return
        self._dots.forget_directions()
        self._aimed_at = None
        if len(queries):
            layout = self._layout
            block = torch.zeros(int(directions.max()) + 1, layout.width, dtype=layout.dtype, device=layout.device)
            for places, batch in self._queries.batches(queries, max(_STAGED_BYTES // self._gradient_bytes, 1)):
                rows = self._queries.compute(self._engines[1], queries[places], batch).gradient
                assert rows is not None
                block.index_add_(0, torch.from_numpy(directions[places]).to(layout.device), rows)
                del rows  # before the next ones are made
            self._dots.aim(block)
        self._aimed_at = key

    def _score(self, positions: np.ndarray, own: Tensor | None, scores: Tensor, share: float) -> None:
        self._dots.inverses = None if own is None else self._inverses
        for places, batch in self._train.batches(positions):
            rows = self._train.compute(self._engines[0], positions[places], batch).gradient
            assert rows is not None
            rows, columns = rows.cpu(), torch.from_numpy(places)
            scores[:, columns] = rows[:, 1 : 1 + len(scores)].T
            if own is not None:
                own[columns] = rows[:, 0]
            self._worker.progress(round(share * len(places)))
