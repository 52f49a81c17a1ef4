"""What both passes of scoring do on a worker: they stream a run's gradients to the device, in blocks."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from gradmill.stages.worker import Worker
from gradmill.store.reader import Run
from gradmill.valuation import algebra
from gradmill.valuation.plan import ScoringSpec, scored_width
from gradmill.valuation.runs import open_pairs

_BLOCK_ROWS = 1024  # smaller row groups are joined, because thin matrix products are slow
_BLOCK_NUMBERS = 2**23


class BlockWork:
    def __init__(self, spec: ScoringSpec, worker: Worker) -> None:
        self.spec, self.config, self.worker, self.device = spec, spec.config, worker, worker.device
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.pairs = open_pairs(self.config)
        self.share = 1.0  # of the usual block, after the device has run out of memory
        self._fold = lru_cache(1)(algebra.Fold)

    def shrink(self) -> None:
        self.share /= 2

    def blocks(self, run: Run, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The gradients of the rows in a range that have one, with their positions in the run."""
        waiting: list[tuple[np.ndarray, np.ndarray]] = []
        for _, valid, matrix in run.gradient_rows(start, stop):
            waiting.append((start + np.flatnonzero(valid), matrix))
            start += len(valid)
            count = sum(len(matrix) for _, matrix in waiting)
            if count and (start >= stop or count >= _BLOCK_ROWS or count * run.manifest.width >= _BLOCK_NUMBERS):
                positions, rows = (torch.from_numpy(np.concatenate(a) if a[1:] else a[0]) for a in zip(*waiting))
                waiting = []
                size = max(1, int(count * self.share))
                for places, block in zip(positions.split(size), rows.split(size)):
                    yield places.to(self.device), block.to(self.device, self.dtype)

    def narrowed(self, block: Tensor, run: Run) -> Tensor:
        """The block at the width at which it is scored."""
        width = scored_width(self.config, run)
        return block if block.shape[1] == width else self._fold(block.shape[1], width, self.device)(block)
