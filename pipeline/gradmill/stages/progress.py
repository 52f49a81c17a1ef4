"""A stage's progress: a bar with the rate and the time left, or else plain log lines."""

import logging
import time
from typing import Any

from tqdm.auto import tqdm

from gradmill.stages.stage import Stage

log = logging.getLogger(__name__)
_LOG_SECONDS = 10


def rows_of(item: Any) -> int:
    return getattr(item, "rows", 1)


class Progress:
    """The clock starts with the first worker, so that the rate leaves start-up out."""

    def __init__(self, stage: Stage, with_bar: bool) -> None:
        self.done = 0  # the rows of finished items
        self._total, self._title, self._with_bar = sum(map(rows_of, stage.items)), stage.title, with_bar
        self._started = self._logged = 0.0
        self._bar: tqdm | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def start(self) -> None:
        if not self._started:
            self._started = self._logged = time.monotonic()
            if self._title and self._with_bar:
                self._bar = tqdm(desc=self._title, total=self._total, unit=" rows", smoothing=0.05, dynamic_ncols=True)

    def show(self, under_way: int = 0) -> None:
        """`under_way` counts the rows that are done in unfinished items."""
        done = min(self.done + under_way, self._total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._title and self._started and time.monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = time.monotonic()
            rate = done / self.seconds
            if done:
                left = tqdm.format_interval((self._total - done) / rate)
                log.info(f"{done:,} of {self._total:,} rows, {rate:,.1f} a second, {left} left")
            else:
                log.info(f"Working on the first of {self._total:,} rows")

    def close(self) -> None:
        if self._bar is not None:
            self.show()
            self._bar.close()
