"""Which item of a stage comes next, and what follows from a failure. Both executors go by it."""

import logging
import time
from collections import Counter, deque
from typing import Any

from gradmill.errors import DeviceFault, GradmillError, Outage, RunFailed, SampleTooLarge
from gradmill.stages.progress import Progress, rows_of
from gradmill.stages.stage import Failure, Stage

log = logging.getLogger(__name__)
_MOST_GIVEN_UP = 3  # once this many items have used up their retries, the rest would probably fail too


class Schedule:
    def __init__(self, stage: Stage, retries: int, progress: Progress) -> None:
        self.stage, self.retries, self.progress = stage, retries, progress
        self.left = len(stage.items)
        self.attempts: Counter[int] = Counter()  # how often each item has failed
        self.shrinks = 0  # how often every worker halves its chunks
        self._queue = deque(range(self.left))
        self._delayed: dict[int, float] = {}  # when each failed item may be tried again
        self._deaths: Counter[int] = Counter()  # how many workers each item has cost
        self._given_up: list[str] = []
        self._too_large: list[str] = []

    def take(self) -> int | None:
        """The index of an item to work on, if one is due."""
        for index, due in list(self._delayed.items()):
            if due <= time.monotonic():
                del self._delayed[index]
                return index
        return self._queue.popleft() if self._queue else None

    def succeed(self, index: int, result: Any) -> None:
        self.left -= 1
        self.progress.done += rows_of(self.stage.items[index])
        self.stage.record(self.stage.items[index], result)

    def fail(self, index: int, failure: Failure) -> None:
        """Queues the item again or gives it up. An error that another attempt cannot mend is raised."""
        if isinstance(failure.error, SampleTooLarge):
            self._too_large.append(str(failure.error))
            self.left -= 1
            return
        item = self.stage.items[index]
        if isinstance(failure.error, DeviceFault) and self.stage.learn:
            if self.stage.learn(failure.error):  # that is progress, so it uses up no retry
                return self._retry(index, failure, delay=0)
        elif failure.error and not isinstance(failure.error, Outage):
            raise failure.error
        delay = 2 ** self.attempts[index]
        if failure.died or failure.out_of_memory:
            # The kernel kills for memory without a word. Scattered deaths cost one halving in all, since they may
            # be pre-emptions; each further death on the same item costs three more.
            self.shrinks = max(self.shrinks, 1 + 3 * self._deaths[index])
            self._deaths[index] += 1
            delay = 0
        self.attempts[index] += 1
        if self.attempts[index] <= self.retries:
            return self._retry(index, failure, delay)
        log.error("%sGiving up on %s.", "" if failure.error else failure.trace, item)
        self._given_up.append(f"{item} failed {self.attempts[index]} times. The last time: {failure.summary}")
        self.left -= 1
        if len(self._given_up) >= _MOST_GIVEN_UP:
            self.check()

    def _retry(self, index: int, failure: Failure, delay: float) -> None:
        log.warning("Trying %s again: %s", self.stage.items[index], failure.summary)
        self._delayed[index] = time.monotonic() + delay
        self.stage.note_retry(self.stage.items[index], failure)

    def check(self) -> None:
        """Raises if any item was left undone."""
        if problems := self._given_up + self._too_large:
            lines = problems[:_MOST_GIVEN_UP]
            if len(problems) > len(lines):
                lines.append(f"And {len(problems) - len(lines)} more.")
            kind: type[GradmillError] = RunFailed if self._given_up else SampleTooLarge
            raise kind("\n".join([*lines, "What is finished is kept, and the same command resumes."]))
