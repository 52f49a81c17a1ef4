"""The place where work is done: the calling process, or one process of a pool."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

Kept = TypeVar("Kept")
Work = Callable[[Any], Any]  # from one item of a stage to its result


@dataclass
class Worker:
    """It lives as long as the command, so what one stage has loaded serves the next."""

    devices: list[str]  # several if one model is spread over them
    memory: int | None = None  # the bytes of host memory for the model and its work
    threads: int = 1
    is_driver: bool = False  # it stands in for a pool that has not started
    progress: Callable[[int], None] = lambda rows: None  # takes the rows just done, or 0 as a sign of life
    _kept: dict[str, tuple[object, Any]] = field(default_factory=dict)
    _work: Any = None
    _shrinks: int = 0

    @property
    def device(self) -> str:
        return self.devices[0]

    def keep(self, slot: str, key: object, make: Callable[[], Kept]) -> Kept:
        """What the slot holds, made anew if it was made for another key."""
        if slot not in self._kept or self._kept[slot][0] != key:
            self._kept.pop(slot, None)  # first, so that two models never take room at once
            self._kept[slot] = key, make()
        return self._kept[slot][1]

    def begin(self, prepare: Callable[["Worker"], Work]) -> None:
        """Turns to the next stage."""
        self._work, self._shrinks = None, 0
        self._work = prepare(self)

    def run(self, item: Any, shrinks: int = 0) -> Any:
        while self._shrinks < shrinks and hasattr(self._work, "shrink"):
            self._work.shrink()
            self._shrinks += 1
        return self._work(item)
