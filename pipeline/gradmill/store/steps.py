"""The rows of training steps, while they wait in memory for their part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, Self

import numpy as np
import pyarrow as pa

from gradmill.errors import Refusal
from gradmill.status import Status
from gradmill.store.rows import OutputRows

Ids = Sequence[int] | Sequence[str] | np.ndarray


@dataclass(slots=True)
class StepRows:
    step: int
    ids: Ids
    loss: np.ndarray
    norm: np.ndarray
    gradient: np.ndarray | None
    status: Sequence[str] | None  # by default `ok`, or `non_finite` where the loss or the norm says so
    error: Sequence[str | None] | None
    await_arrays: Callable[[], None] | None
    time: float = field(default_factory=monotonic)

    def copy(self) -> Self:
        ids = self.ids.copy() if isinstance(self.ids, np.ndarray) else self.ids
        gradient = None if self.gradient is None else self.gradient.copy()
        return replace(self, ids=ids, loss=self.loss.copy(), norm=self.norm.copy(), gradient=gradient)


def checked_ids(ids: Ids, count: int, text: bool | None) -> Ids:
    """The ids as an array of integers or a new list. `text` is whether earlier ids were strings, if there were any."""
    if len(ids) != count:
        raise Refusal(f"There are {len(ids)} ids for {count} losses. Give one id for each sample.")
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind == "i" and not text:
        return ids
    values: list[Any] = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
    if text is None and values:
        text = isinstance(values[0], str)
    for value in values:
        if not (_is_text(value) if text else _is_int64(value)):
            raise Refusal(f"The ids of a recording are all 64-bit integers or all strings, unlike {value!r}.")
    return values


def joined(steps: Sequence[StepRows], group_rows: int, dtype: str) -> Iterator[OutputRows]:
    """The steps' rows, with small steps joined into groups of up to `group_rows`."""
    group: list[StepRows] = []
    count = 0
    for rows in steps:
        if group and count + len(rows.ids) > group_rows:
            yield _as_output(group, dtype)
            group, count = [], 0
        group.append(rows)
        count += len(rows.ids)
    yield _as_output(group, dtype)


def _as_output(group: Sequence[StepRows], dtype: str) -> OutputRows:
    status: list[str] = []
    error: list[str | None] = []
    for rows in group:
        if rows.await_arrays:
            rows.await_arrays()
        status += rows.status or [Status.OK.value] * len(rows.ids)
        error += rows.error or [None] * len(rows.ids)

    def column(name: str, kind: str) -> np.ndarray:
        arrays = [getattr(rows, name) for rows in group]
        with np.errstate(over="ignore"):  # a number too large for the dtype gets a status below
            return np.ascontiguousarray(arrays[0] if len(arrays) == 1 else np.concatenate(arrays), kind)

    loss, norm = column("loss", dtype), column("norm", dtype)
    for row in np.flatnonzero(~(np.isfinite(loss) & np.isfinite(norm))):
        if status[row] == Status.OK:
            status[row], error[row] = Status.NON_FINITE.value, "The loss or the gradient holds a NaN or an infinity."
    if isinstance(group[0].ids[0], str):
        ids = pa.array([value for rows in group for value in rows.ids], pa.string())
    else:
        ids = pa.array(np.concatenate([np.asarray(rows.ids, np.int64) for rows in group]))
    steps = pa.array(np.repeat([rows.step for rows in group], [len(rows.ids) for rows in group]))
    gradient = None if group[0].gradient is None else column("gradient", dtype)
    return OutputRows({"sample_id": ids, "step": steps}, loss, norm, gradient, status, error)


def _is_int64(value: Any) -> bool:
    return isinstance(value, int | np.integer) and -(2**63) <= int(value) < 2**63


def _is_text(value: Any) -> bool:
    """A lone surrogate, as in a badly encoded file name, would fail every flush of its step."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
