"""The first pass of `influence` and `trak`: sums the second moment of a range of training gradients."""

import numpy as np
import torch

from gradmill.valuation import algebra
from gradmill.valuation.blocks import BlockWork
from gradmill.valuation.plan import RowRange, scored_width


class MomentWork(BlockWork):
    def __call__(self, part: RowRange) -> dict[str, np.ndarray]:
        run = self.pairs[part.checkpoint].train
        width = scored_width(self.config, run)
        total = torch.zeros(width, width, dtype=self.dtype, device=self.device)
        for _, block in self.blocks(run, part.start, part.stop):
            rows = self.narrowed(block, run)
            if self.config.moment == "balanced":
                rows = algebra.divide_rows(rows, algebra.row_norms(rows).sqrt())
            algebra.add_moment(total, rows)
            self.worker.progress(len(rows))
        return {"moment": total.cpu().numpy()}
