"""Settles how a batch is read, where its lists could hold either fields or samples."""

from typing import Any

from gradmill.engine.checks.habits import observe_if_it_runs
from gradmill.engine.forward import Forward
from gradmill.engine.samples import Path, Samples, readings


class BatchReader:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._confirmed: set[frozenset[Path]] = set()

    def __call__(self, batch: Any) -> Samples:
        """Only the loss function can tell: under the right reading, it gives one loss for each row that is taken."""
        possible = readings(batch)
        known = [samples for samples in possible if samples.columns in self._confirmed]
        if len(known) == 1:
            return known[0]
        for samples in possible:
            if len(possible) == 1 or self._fits(samples):
                if samples.size > 1:  # a batch of one fits several readings
                    self._confirmed.add(samples.columns)
                return samples
        return possible[0]

    def _fits(self, samples: Samples) -> bool:
        parts = [samples.take(range(size)).to(self._forward.device) for size in (1, 2) if size <= samples.size]
        return all(observe_if_it_runs(self._forward, part) for part in parts)
