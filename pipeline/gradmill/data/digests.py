"""Hashes of what a built dataset holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradmill.data.columns import images
from gradmill.data.columns.numbers import from_tensor
from gradmill.data.rows import DEEPEST, WINDOW_BYTES
from gradmill.data.user_code import is_graph, opened

_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels", "y")


def spaced(count: int, sample_bytes: int, most_bytes: int, most_samples: int) -> list[int]:
    """Every position if the budget allows it, or else evenly spaced ones."""
    chosen = min(max(most_bytes // max(sample_bytes, 1), 16), most_samples, count)
    return np.linspace(0, count - 1, chosen).round().astype(int).tolist()


def spaced_as_in_release_0_1(count: int, sample_bytes: int) -> list[int]:
    return spaced(count, sample_bytes, WINDOW_BYTES, 20_000)


def absorb(digest: Any, value: Any) -> None:
    """The fingerprints of release 0.1's runs depend on exactly what this hashes."""
    if hasattr(value, "detach") and hasattr(value, "dtype"):
        value = from_tensor(value)
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(str(value.shape).encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data if value.size else b"")
    elif images.is_image(value):
        digest.update(value.tobytes())
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for item in value:
            absorb(digest, item)
    else:
        text = repr(value)
        digest.update((type(value).__name__ if " at 0x" in text and not isinstance(value, str) else text).encode())


def spelled_out(value: Any, depth: int = 0) -> Any:
    """The value in types that `absorb` reads whole. The `repr` of a large array or of a graph leaves numbers out."""
    value = value.to_dict() if is_graph(value) else opened(value)
    if isinstance(value, pa.Array):
        value = _arrow_parts(value)
    elif hasattr(value, "to_numpy"):
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if depth > DEEPEST:
        return None
    if isinstance(value, Mapping):
        return {key: spelled_out(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float, str}:
        return [spelled_out(item, depth + 1) for item in value]
    return value


def listed_labels(dataset: Any) -> Iterator[Any]:
    """The labels that a dataset keeps in an attribute, as torchvision's do. They can be read without any image."""
    attributes = getattr(dataset, "__dict__", {})
    for name in _LABEL_ATTRIBUTES:
        if isinstance(attributes.get(name), list | tuple) or hasattr(attributes.get(name), "shape"):
            yield attributes[name]
    if "dataset" in attributes:  # a Subset
        yield attributes.get("indices")
        yield from listed_labels(attributes["dataset"])
    if isinstance(attributes.get("datasets"), list):  # a ConcatDataset
        for inner in attributes["datasets"]:
            yield from listed_labels(inner)


def _arrow_parts(column: pa.Array) -> list[Any]:
    """Its values, which unlike its buffers do not depend on how the table was put together."""
    gaps = column.is_null().to_numpy(zero_copy_only=False)
    if isinstance(column, _LISTS):
        return [gaps, pc.list_value_length(column).drop_null(), column.flatten()]
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return [gaps, column.drop_null().to_numpy()]
    return column.to_pylist()
