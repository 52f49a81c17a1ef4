"""A bar with the rate and the time left on a terminal; plain log lines elsewhere."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

log = logging.getLogger(__name__)
LOG_INTERVAL = 10  # seconds


class Progress:
    """The clock starts with the first worker, so that the rate leaves start-up out."""

    def __init__(self, total: int, unit: str) -> None:
        self.total, self.unit = total, unit
        self.started: float | None = None
        self._logged = 0.0
        self._bar: tqdm | None = None

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        with (
            logging_redirect_tqdm([logging.getLogger("gradmill")]) if sys.stderr.isatty() else contextlib.nullcontext()
        ):
            try:
                yield
            finally:
                if self._bar is not None:
                    self._bar.close()

    def start(self) -> None:
        if self.started is None:
            self.started = self._logged = time.monotonic()
            if sys.stderr.isatty():
                self._bar = tqdm(total=self.total, unit=f" {self.unit}", smoothing=0.05, dynamic_ncols=True)

    def update(self, done: int) -> None:
        now, done = time.monotonic(), min(done, self.total)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self.started is not None and now - self._logged >= LOG_INTERVAL:
            self._logged = now
            rate = done / (now - self.started)
            left = tqdm.format_interval((self.total - done) / rate) if rate else "unknown time"
            log.info(f"{done:,} of {self.total:,} {self.unit}, {rate:,.1f} a second, {left} left")
