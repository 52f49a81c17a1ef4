"""Compares a range of training gradients with those before them and with the queries', a block at a time."""

import numpy as np
import torch
from torch import Tensor

from gradmill.store.reader import Run
from gradmill.valuation import algebra
from gradmill.valuation.blocks import BlockWork
from gradmill.valuation.plan import RowRange

_MOST_COLUMNS = 4096  # of the cosines that are held at once


class DuplicateWork(BlockWork):
    def __call__(self, part: RowRange) -> dict[str, np.ndarray]:
        """For each set: the positions of the samples, those of their matches, and the cosines."""
        train, query = self.pairs[0].train, self.pairs[0].query
        blocks = list(self.blocks(train, part.start, part.stop))
        found: dict[str, np.ndarray] = {}
        if blocks:
            positions = torch.cat([places for places, _ in blocks])
            rows = torch.cat([_unit(block) for _, block in blocks])
            del blocks
            found |= self._matches("train", positions, rows, train, part.stop)
            if query is not None:
                found |= self._matches("query", positions, rows, query, len(query))
        self.worker.progress(part.rows)
        return found

    def _matches(self, role: str, positions: Tensor, rows: Tensor, run: Run, stop: int) -> dict[str, np.ndarray]:
        best, others = rows.new_zeros(len(rows), 0), positions.new_zeros(len(rows), 0)
        for all_places, whole in self.blocks(run, 0, stop):
            for places, block in zip(all_places.split(_MOST_COLUMNS), whole.split(_MOST_COLUMNS)):
                cosines = rows @ _unit(block).T
                if role == "train":  # each pair is listed once, under its later row
                    cosines.masked_fill_(places >= positions[:, None], -1)
                cosines, at = cosines.topk(min(self.config.top_k, len(places)), dim=1)
                best, others = torch.cat([best, cosines], 1), torch.cat([others, places[at]], 1)
                best, at = best.topk(min(self.config.top_k, best.shape[1]), dim=1)
                others = others.gather(1, at)
                self.worker.progress(0)
        close = best >= self.config.duplicate_cosine
        found = {"samples": positions[:, None].expand_as(best), "others": others, "cosines": best.clamp(max=1)}
        return {f"{role} {name}": tensor[close].cpu().numpy() for name, tensor in found.items()}


def _unit(rows: Tensor) -> Tensor:
    return algebra.divide_rows(rows, algebra.row_norms(rows))
