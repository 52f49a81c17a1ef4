"""How scoring is cut into ranges of rows. The cuts depend on the runs alone, never on the workers."""

import math
from dataclasses import dataclass

import numpy as np

from gradmill.store.reader import Run
from gradmill.valuation.config import ScoreConfig

_MOST_ROWS = 8192  # of a range to score, whose scores against a block of queries are held at once
_RANGE_NUMBERS = 2**25
_MOST_MOMENTS = 256
_LEAST_FLOAT32_DAMPING = 0.1  # below it, the rounding of float32 would show in the inverse


@dataclass(frozen=True)
class RowRange:
    """Rows [start, stop) of the training set, and the name under which a pass saves its result for them."""

    index: int
    start: int
    stop: int
    result: str
    checkpoint: int = 0

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def __str__(self) -> str:
        return f"rows {self.start:,} to {self.stop - 1:,}"


@dataclass
class ScoringSpec:
    """All that a worker needs. Its paths are absolute."""

    config: ScoreConfig
    key: str  # in the name of every intermediate result, so that those of other settings are never taken up
    dtype: str  # of the arithmetic
    numbers: int  # in all the runs' gradients
    queries: np.ndarray  # the positions of the usable rows of the query runs
    groups: np.ndarray  # the index of each one's group
    group_names: list[str | None]

    @property
    def is_small(self) -> bool:
        return self.numbers <= _RANGE_NUMBERS

    def cut(self, name: str, total: int, rows: int, checkpoint: int = 0) -> list[RowRange]:
        """The ranges of the pass with this name."""
        ends = [(start, min(start + rows, total)) for start in range(0, total, rows)]
        return [
            RowRange(index, start, stop, f"{self.key}-{name}-{start}-{stop}.arrays", checkpoint)
            for index, (start, stop) in enumerate(ends)
        ]

    def whitener_of(self, checkpoint: int) -> str:
        return f"{self.key}-whitener-{checkpoint}.arrays"


def scored_width(config: ScoreConfig, run: Run) -> int:
    return min(run.manifest.width, config.max_width) if config.preconditioned else run.manifest.width


def choose_dtype(config: ScoreConfig, runs: list[Run]) -> str:
    delicate = config.preconditioned and config.chosen_damping < _LEAST_FLOAT32_DAMPING
    return "float64" if delicate or any(run.manifest.dtype == "float64" for run in runs) else "float32"


def moment_rows(config: ScoreConfig, run: Run) -> int:
    """Each range leaves a whole matrix behind, so it reads at least four times as many numbers as that holds."""
    numbers = max(4 * scored_width(config, run) ** 2, _RANGE_NUMBERS)
    rows = config.output.shard_rows or math.ceil(numbers / run.manifest.width)
    return max(rows, math.ceil(len(run) / _MOST_MOMENTS))


def score_rows(config: ScoreConfig, run: Run, queries: int) -> int:
    """The work on a range may have to read the queries anew, so it has at least as many rows as they do."""
    if config.method == "kronecker":  # a row costs as much as its extraction, and each query as much as two rows
        like_a_part = max(part.rows for part in run.parts)
        return config.output.shard_rows or min(_MOST_ROWS, max(like_a_part, 8 * queries if config.top_k else 0))
    return config.output.shard_rows or min(_MOST_ROWS, max(_RANGE_NUMBERS // run.manifest.width, queries, 1))
