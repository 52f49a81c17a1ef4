"""The columns of `values/` that come from the forward pass, whatever the method of scoring."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.spec import CLASS_PREDICTION, SUMMARIES, TOKEN_COUNT
from gradmill.store.reader import Run

_COLUMNS = {CLASS_PREDICTION: ("label", "predicted", "confidence", "suggested_label"), TOKEN_COUNT: ("tokens",)}


def added_columns(run: Run) -> list[str]:
    """A kept column of the same name stays as it is."""
    kept = {name.lower() for name in run.manifest.keep}
    return [name for extra in run.manifest.extra for name in _COLUMNS.get(extra, ()) if name not in kept]


def with_predictions(table: pa.Table, run: Run, start: int, stop: int) -> pa.Table:
    """`table` has a row for each of the run's rows from `start` to `stop`, also for those with a status."""
    columns = {}
    if CLASS_PREDICTION in run.manifest.extra:
        label, predicted, confidence = _numbers(run, CLASS_PREDICTION, start, stop).T
        classes = run.manifest.facts.get("classes")
        columns["label"] = _named(label, classes)
        columns["predicted"] = _named(predicted, classes)
        columns["confidence"] = pa.array(confidence, from_pandas=True)
        columns["suggested_label"] = _named(np.where(label == predicted, np.nan, predicted), classes)
    if TOKEN_COUNT in run.manifest.extra:
        columns["tokens"] = _whole(_numbers(run, TOKEN_COUNT, start, stop)[:, 0])
    for name in added_columns(run):
        table = table.append_column(name, columns[name])
    return table


def _numbers(run: Run, name: str, start: int, stop: int) -> np.ndarray:
    column = run.rows(start, stop, [name])[name]
    numbers = np.full((len(column), SUMMARIES[name]), np.nan)
    numbers[column.is_valid().to_numpy()] = pc.list_flatten(column).to_numpy().reshape(-1, SUMMARIES[name])
    return numbers


def _whole(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers, from_pandas=True).cast(pa.int64())


def _named(numbers: np.ndarray, classes: list[str] | None) -> pa.Array:
    """A model may have more outputs than the data has names. Those go by their index."""
    indices = _whole(numbers)
    if classes is None:
        return indices
    count = (pc.max(indices).as_py() or 0) + 1
    return pa.array([*classes, *map(str, range(len(classes), count))], pa.string()).take(indices)
