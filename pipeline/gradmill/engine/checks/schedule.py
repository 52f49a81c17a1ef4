"""When the engine audits itself: whenever a chunk goes well beyond all those that have passed."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor


class Extent(NamedTuple):
    rows: int
    spreads: tuple[int, ...]  # for each column, how far apart its shortest and its longest sample are

    @classmethod
    def of(cls, rows: int, signs_of_padding: Sequence[Tensor]) -> "Extent":
        arrays = [sign.numpy() for sign in signs_of_padding]
        return cls(rows, tuple(int(array.max()) - int(array.min()) for array in arrays))


class AuditSchedule:
    """Each measure has to double, so the audits of a run grow only with the logarithm of its chunks' sizes."""

    def __init__(self) -> None:
        self._most_rows: dict[Hashable, int] = {}  # by kind of graph
        self._widest: dict[int, int] = {}  # by column

    def is_due(self, kind: Hashable, extent: Extent) -> bool:
        if extent.rows >= 2 * self._most_rows.get(kind, 0):
            return True
        return any(spread > 2 * self._widest.get(column, 0) for column, spread in enumerate(extent.spreads))

    def passed(self, kind: Hashable, extent: Extent) -> None:
        self._most_rows[kind] = max(extent.rows, self._most_rows.get(kind, 0))
        for column, spread in enumerate(extent.spreads):
            self._widest[column] = max(spread, self._widest.get(column, 0))
