"""The scoring pass of `kronecker`, which runs a range of training rows through the model of each checkpoint."""

import numpy as np
import torch
from torch import Tensor

from gradmill.stages.output import Claim
from gradmill.stages.worker import Worker
from gradmill.valuation.methods.kronecker import FittedModel, KroneckerScorer
from gradmill.valuation.plan import RowRange, ScoringSpec
from gradmill.valuation.score_pass import ScoreWork, layer_squares

_MOST_SCORES = 1 << 25  # that are held at once


class KroneckerWork(ScoreWork):
    """For neighbours each query is a direction of its own. Without them, each group's queries add up to one."""

    def __init__(self, spec: ScoringSpec, models: list[FittedModel], claim: Claim, worker: Worker) -> None:
        super().__init__(spec, claim, worker)
        self._models = models
        self._directions = np.arange(len(spec.queries)) if spec.config.top_k else spec.groups
        if not spec.config.top_k:
            self.groups = np.arange(len(spec.group_names))
        self._scorer: tuple[int, KroneckerScorer] | None = None
        self._shrinks = 0

    def shrink(self) -> None:
        self._shrinks += 1
        self._scorer = None

    def _query_blocks(self, part: RowRange) -> list[tuple[int, int]]:
        count, size = len(self.groups), max(_MOST_SCORES // part.rows >> self._shrinks, 1)
        return [(first, min(first + size, count)) for first in range(0, count, size)] or [(0, 0)]

    def _scores(self, part: RowRange, usable: np.ndarray, first: int, last: int, own: Tensor, layers: Tensor) -> Tensor:
        places = np.flatnonzero(usable)
        chosen = (self._directions >= first) & (self._directions < last)
        queries, directions = self.spec.queries[chosen], self._directions[chosen] - first
        columns = torch.from_numpy(places).to(self.device)
        tile = torch.zeros(last - first, part.rows, dtype=self.dtype, device=self.device)
        share = 1 / (len(self.pairs) * len(self._query_blocks(part)))
        for checkpoint, pair in enumerate(self.pairs):
            found = self._scorer_of(checkpoint).scores(part.start + places, queries, directions, first == 0, share)
            own.index_add_(0, columns, found[0].to(own), alpha=pair.weight)
            tile.index_add_(1, columns, found[1].to(tile), alpha=pair.weight)
        if first == 0 and self.pairs[0].train.manifest.row_form.has_slices:
            for _, block in self.blocks(self.pairs[0].train, part.start, part.stop):
                layers += layer_squares(block, self.pairs[0].train)
        return tile

    def _scorer_of(self, checkpoint: int) -> KroneckerScorer:
        if self._scorer is None or self._scorer[0] != checkpoint:
            self._scorer = None  # first, so that two never take room at once
            scorer = KroneckerScorer(
                self._models[checkpoint], self.config.chosen_damping, len(self.groups), self.worker
            )
            for _ in range(self._shrinks):
                scorer.shrink()
            self._scorer = checkpoint, scorer
        return self._scorer[1]
