"""Samples from the user's own map-style dataset."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from gradmill.data.columns import images
from gradmill.data.columns.names import match
from gradmill.data.rows import WINDOW_BYTES, InputRows, from_samples, size_of
from gradmill.data.samples import seed, seeded
from gradmill.data.shards import Shard, Span, ranges
from gradmill.data.source import Source
from gradmill.data.survey import Block
from gradmill.errors import Refusal, RunFailed, is_resource_error
from gradmill.status import Status
from gradmill.targets import built, explain

NAME = "data.build"
_MOST_FINGERPRINTED = 20_000


class BuiltSource(Source):
    @property
    def layout(self) -> str:
        return "single"

    @cached_property
    def _dataset(self) -> Any:
        from torch.utils.data import DataLoader, IterableDataset

        with seeded():
            dataset: Any = built(self.config.build, is_product=lambda given: hasattr(given, "__len__"))
        if type(dataset).__name__ == "DataFrame":
            return dataset.to_dict("records") if hasattr(dataset, "iloc") else dataset.to_dicts()
        dataset = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexable or isinstance(dataset, IterableDataset | Mapping | str):
            raise Refusal(
                f"data.build returned a {type(dataset).__name__}. It must return a map-style dataset, with "
                "__len__ and a __getitem__ that takes a row number, so that workers can share it."
            )
        if isinstance(dataset, tuple) and len(dataset) < 4 and all(getattr(item, "ndim", 0) for item in dataset):
            raise Refusal("data.build returned a tuple of arrays. Wrap them in a torch.utils.data.TensorDataset.")
        return dataset

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray] | None:
        """A TensorDataset's columns, which are read by slices."""
        import torch

        if type(self._dataset) is not torch.utils.data.TensorDataset or self.config.transform:
            return None
        tensors = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in self._dataset.tensors)
        return self._named(tuple(tensor.detach().cpu().numpy() for tensor in tensors))

    @cached_property
    def _first(self) -> dict[str, Any]:
        """The first sample that loads."""
        failure: Exception | None = None
        for index in range(min(len(self._dataset), 32)):
            try:
                with seeded(index):
                    return self._named(self._dataset[index])
            except Refusal:
                raise
            except Exception as error:
                failure = failure or error
        if failure:
            raise Refusal(f"The dataset from data.build cannot give its first samples: {explain(failure)}")
        return {}

    def _named(self, sample: Any) -> dict[str, Any]:
        if hasattr(sample, "_asdict"):
            sample = sample._asdict()
        if isinstance(sample, Mapping):
            return {str(name): value for name, value in sample.items()}
        is_tuple = isinstance(sample, tuple) or (isinstance(sample, list) and not _is_one_input(sample))
        items = list(sample) if is_tuple else [sample]
        names = self.config.columns or ["input", "target"][: len(items)]
        if len(items) > 2 and not self.config.columns:
            names = [*(f"input_{position}" for position in range(len(items) - 1)), "target"]
        if len(names) != len(items):
            raise Refusal(f"data.columns has {len(names)} names, and the dataset's samples have {len(items)} items.")
        named: dict[str, Any] = {}
        for name, item in zip(names, items):
            named |= self._named(item) if isinstance(item, Mapping) else {name: item}
        return named

    def _fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        """Of every sample of a small dataset, and of evenly spaced ones of a large one."""
        count, digest = len(self._dataset), hashlib.sha256()
        if self._arrays is not None:
            _absorb(digest, self._arrays)
        else:
            most = min(max(WINDOW_BYTES // max(size_of(self._first), 1), 16), _MOST_FINGERPRINTED, count)
            indices = np.linspace(0, count - 1, most).round().astype(int).tolist()
            with seeded():
                for index in indices:
                    _absorb(digest, self._sample(index)[0])
        return {NAME: f"{count}:{digest.hexdigest()[:20]}"}

    def _headers(self) -> Iterator[tuple[str, list[str], str]]:
        if len(self._dataset):
            hint = "A pair's columns are `input` and `target`; data.columns gives a tuple's items other names."
            yield "The dataset", list(self._first), hint

    def _plan(self, shard_rows: int, files: list[str]) -> Iterator[Shard]:
        for start, count in ranges(len(self._dataset), shard_rows) if files else ():
            yield Shard((Span(NAME, self.files()[NAME], start, count),))

    def _scan(self, columns: list[str]) -> Iterator[Block]:
        """Loading every sample is slow, so labels that are indices already are checked by the workers instead."""
        first = list(self._first.values())[match(columns[:1], list(self._first), NAME)[columns[0]]]
        has_names = isinstance(first[0] if isinstance(first, list) and first else first, str)
        if self.config.id is not None or self.config.keep or self._arrays or (has_names and not self.config.classes):
            yield from super()._scan(columns)

    def _read(self, shard: Shard, columns: list[str]) -> Iterator[InputRows]:
        span = shard.spans[0]
        if str(len(self._dataset)) != span.fingerprint.partition(":")[0]:
            raise RunFailed(f"data.build gives {len(self._dataset)} samples here, and another number on the driver.")
        stored = list(self._first)
        names = {name: stored[at] for name, at in match(columns, stored, NAME).items()}
        start, end = span.start, span.start + span.rows
        while start < end:
            rows = self._block(start, min(end, start + 2**16), set(names.values()))
            rows.columns = {name: rows.columns[source] for name, source in names.items()}
            rows.ids = self._numbered(span, start - span.start, rows.count)
            start += rows.count
            yield rows

    def _block(self, start: int, end: int, names: set[str]) -> InputRows:
        if self._arrays is not None:
            arrays: dict[str, Any] = {name: self._arrays[name][start:end] for name in names}
            return InputRows(end - start, arrays, nbytes=size_of(arrays))
        rows, samples = InputRows(0, {}), []
        with seeded():
            while start + rows.count < end and rows.nbytes < WINDOW_BYTES // 4:
                sample, failure = self._sample(start + rows.count)
                if failure:
                    rows.reject(rows.count, Status.ERROR, f"the dataset raised {failure}")
                samples.append(sample)
                rows.count, rows.nbytes = rows.count + 1, rows.nbytes + size_of(sample)
        rows.columns = from_samples(samples, names)
        return rows

    def _sample(self, index: int) -> tuple[Mapping[str, Any], str | None]:
        seed(index)  # random augmentation then gives a sample the same draw on any worker
        try:
            return self._named(self._dataset[index]), None
        except Exception as error:
            if is_resource_error(error):
                raise
            return {}, explain(error)


def _is_one_input(sample: list[Any]) -> bool:
    """A list of token ids or of chat messages, rather than a tuple written as a list."""
    return all(isinstance(item, int | float) for item in sample) or all(isinstance(item, Mapping) for item in sample)


def _absorb(digest: Any, value: Any) -> None:
    if hasattr(value, "detach"):
        value = (value.float() if "bfloat" in str(value.dtype) else value).detach().cpu().numpy()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(str(value.shape).encode())
        digest.update(np.ascontiguousarray(value).data.cast("B") if value.size else b"")
    elif images.is_image(value):
        digest.update(value.tobytes())
    elif isinstance(value, list | tuple) and not all(isinstance(item, int | float) for item in value):
        for item in value:
            _absorb(digest, item)
    else:
        text = repr(value)
        digest.update((type(value).__name__ if " at 0x" in text and not isinstance(value, str) else text).encode())
