"""The range that a field's numbers must lie in, because the model or its loss looks something up with them."""

from dataclasses import dataclass

import numpy as np

from gradmill.data.rows import InputRows
from gradmill.status import Status
from gradmill.tasks.batching.batch import Fields
from gradmill.tasks.batching.features import blocks


@dataclass(frozen=True)
class IndexRange:
    what: str  # the word for one index, such as `label`
    size: int
    low: int = 0
    ignored: int | None = None  # a value that is allowed outside the range

    def outside(self, values: np.ndarray) -> np.ndarray:
        """NaN is outside too."""
        whole = np.trunc(values) if values.dtype.kind == "f" else values
        inside = (whole >= self.low) & (whole < self.size)
        return ~inside if self.ignored is None else ~inside & (whole != self.ignored)

    def complaint(self, value: float) -> str:
        if np.isnan(value):
            return f"a cell is empty, and the model uses it as an index from 0 to {self.size - 1}"
        return f"the {self.what} {int(value) if np.isfinite(value) else value} is outside 0 to {self.size - 1}"


@dataclass(frozen=True)
class Bound:
    """The range holds for the rows whose fields have these `shapes`. `places` says which numbers are indices."""

    key: str
    allowed: IndexRange
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    places: tuple[int, ...] | None = None  # None for all

    def enforce(self, fields: Fields, rows: InputRows) -> None:
        """Gives a status to each row that is out of range."""
        shapes = [(fields.values[key], shape) for key, shape in self.shapes if key in fields.values]
        for start, block in blocks(fields.values.get(self.key, [])):
            if block.dtype.kind not in "iuf" or not block.size:
                continue
            if dict(self.shapes).get(self.key) not in (None, block.shape[1:]):
                continue
            values = block.reshape(len(block), -1)
            if self.places is not None:
                values = values[:, list(self.places)]
            outside = self.allowed.outside(values)
            for row in np.flatnonzero(outside.any(1)):
                if all(np.shape(field[start + row]) == shape for field, shape in shapes):
                    rows.reject(start + row, Status.BAD_INPUT, self.allowed.complaint(values[row][outside[row]][0]))
