"""A DataFrame or a TensorDataset, whose columns are read by slices."""

from typing import Any

import numpy as np
import pyarrow as pa

from gradmill.data.columns.names import match
from gradmill.data.formats.tables import unwrapped
from gradmill.data.rows import Column

Columns = dict[str, pa.ChunkedArray | np.ndarray | list[Any]]


def is_frame(given: Any) -> bool:
    return isinstance(given, pa.Table) or any(kind.__name__ == "DataFrame" for kind in type(given).__mro__)


def frame_columns(frame: Any, named: list[str]) -> Columns:
    """As Parquet would store them. A pandas index is a column only if the config names it."""
    if not hasattr(frame, "iloc"):
        table = frame if isinstance(frame, pa.Table) else frame.to_arrow()
        return dict(zip(table.column_names, table.columns))
    levels = [name for name in frame.index.names if name is not None and str(name) in named and name not in frame]
    series = [*frame.items(), *((name, frame.index.get_level_values(name)) for name in levels)]
    match(named, [str(name) for name, _ in series], "The DataFrame")  # refuses a name that two columns have
    return {str(name): _converted(values) for name, values in series}


def records(frame: Any) -> list[dict[str, Any]]:
    if isinstance(frame, pa.Table):
        return frame.to_pylist()
    return frame.to_dict("records") if hasattr(frame, "iloc") else frame.to_dicts()


def sliced(column: Any, start: int, end: int) -> Column:
    part = column[start:end]
    if not isinstance(part, pa.ChunkedArray):
        return part
    return unwrapped(part.chunk(0) if part.num_chunks == 1 else part.combine_chunks())


def _converted(values: Any) -> pa.ChunkedArray | list[Any]:
    try:
        array = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return values.tolist()  # cells that Parquet cannot hold, such as tensors and images
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
