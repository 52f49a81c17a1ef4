"""What `data.build` returns, as numbered samples with named columns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from gradmill.data import frames
from gradmill.data.collate import Collation
from gradmill.data.columns.names import match, named
from gradmill.data.columns.numbers import from_tensor
from gradmill.data.config import DataConfig, columns_of
from gradmill.data.streams import Stream
from gradmill.data.user_code import columns_in, failure_of, function, graph_refusal, is_graph
from gradmill.errors import GradmillError, Refusal
from gradmill.seeding import seed, seeded
from gradmill.targets import built

Loaded = tuple[Mapping[str, Any], str | None]  # a sample, or why there is none


class Built:
    def __init__(self, config: DataConfig) -> None:
        from torch.utils.data import DataLoader, IterableDataset

        from gradmill.data import loaders

        self._config = config
        with seeded():
            given = built(
                config.build, is_product=lambda given: hasattr(given, "__len__") or hasattr(given, "__iter__")
            )
        self._loader = given if isinstance(given, DataLoader) else None
        self.dataset: Any = given if self._loader is None else self._loader.dataset
        self.is_stream = isinstance(self.dataset, IterableDataset)
        if self.is_stream:
            self.dataset = Stream(self.dataset)
        _check(self.dataset)
        # After a transform, data.collate is applied with it.
        collate, name = None if config.transform else function("data.collate", config.collate), "data.collate"
        self.order: np.ndarray | None = None  # the dataset's positions that are rows, unless that is all in order
        if self._loader is not None:
            loaders.check(self._loader)
            if not self.is_stream or self._loader.drop_last:
                self.order = loaders.drawn(self._loader, len(self.dataset))
            if not config.collate:
                collate, name = loaders.own_collate(self._loader), "the DataLoader's collate_fn"
        self._collation = Collation(collate, name) if collate else None
        if self._collation and frames.is_frame(self.dataset):
            self.dataset = frames.records(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset if self.order is None else self.order)

    def uncollated(self) -> "Built":
        plain = copy(self)
        plain._collation = None
        plain.__dict__.pop("columns", None)
        return plain

    @cached_property
    def columns(self) -> frames.Columns | None:
        """Those of a DataFrame or a TensorDataset, which need not be read sample by sample."""
        from torch.utils.data import TensorDataset

        if frames.is_frame(self.dataset):
            return frames.frame_columns(self.dataset, named(self._config))
        is_changed = self._config.transform or self._collation or self.order is not None
        if type(self.dataset) is not TensorDataset or is_changed:
            return None
        return columns_in(tuple(map(from_tensor, self.dataset.tensors)), self._config.columns)

    def samples(self, rows: Sequence[int]) -> list[Loaded]:
        """Call it under `seeded`."""
        fetched = [self._fetched(row if self.order is None else int(self.order[row])) for row in rows]
        if self._collation is None:
            return [({}, failure) if failure else self._named(sample) for sample, failure in fetched]
        collated = iter(self._collation.rows([sample for sample, failure in fetched if not failure]))
        return [({}, failure) if failure else self._collated(sample, *next(collated)) for sample, failure in fetched]

    def _collated(self, sample: Any, row: Any, failure: str | None) -> Loaded:
        columns, failure = ({}, failure) if failure else self._named(row)
        return ({}, failure) if failure else ({**columns, **self._copied(sample)}, None)

    def _fetched(self, position: int) -> tuple[Any, str | None]:
        seed(position)  # random augmentation then gives a sample the same draw on any worker
        try:
            if self._loader is not None and getattr(self.dataset, "__getitems__", None):
                return self._fetched_as_by_the_loader(position), None
            return self.dataset[position], None
        except Exception as error:
            if self.is_stream and isinstance(error, GradmillError):
                raise
            return None, failure_of(error, "the dataset")

    def _fetched_as_by_the_loader(self, position: int) -> Any:
        samples = self.dataset.__getitems__([position])
        if not isinstance(samples, list) or len(samples) != 1:
            raise TypeError("its __getitems__ must return a list of samples")
        return samples[0]

    def _named(self, sample: Any) -> Loaded:
        try:
            columns = columns_in(sample, self._config.columns)
        except Refusal as error:
            return {}, str(error)
        if not self._config.transform and any(map(is_graph, columns.values())):
            raise graph_refusal()
        return columns, None

    def _copied(self, sample: Any) -> dict[str, Any]:
        """The id and the kept columns come from the sample itself, since a collate function may drop them."""
        if wanted := columns_of([self._config.id, self._config.keep]):
            with suppress(Refusal):
                columns = columns_in(sample, self._config.columns)
                names = list(columns)
                aside = match(columns_of([self._config.input, self._config.target]), names, "").values()
                return {names[at]: columns[names[at]] for at in match(wanted, names, "").values() if at not in aside}
        return {}


def _check(dataset: Any) -> None:
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__") or isinstance(dataset, Mapping | str):
        raise Refusal(
            f"data.build returned a {type(dataset).__name__}. It must return a map-style dataset, with __len__ and a "
            "__getitem__ that takes a row number; or an IterableDataset, a DataLoader or a DataFrame."
        )
    if isinstance(dataset, tuple) and len(dataset) < 4 and all(getattr(item, "ndim", 0) for item in dataset):
        raise Refusal("data.build returned a tuple of arrays. Wrap them in a torch.utils.data.TensorDataset.")
