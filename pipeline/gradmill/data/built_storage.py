"""Samples from what `data.build` returns: a dataset, a DataLoader or a DataFrame."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import pyarrow as pa
import xxhash

from gradmill.data import digests, frames
from gradmill.data.built import Built
from gradmill.data.columns.names import match
from gradmill.data.columns.optional import late_columns
from gradmill.data.rows import WINDOW_BYTES, InputRows, from_samples, size_of
from gradmill.data.selection import Header
from gradmill.data.shards import Shard, Span, ranges
from gradmill.data.storage import Storage
from gradmill.errors import Refusal, RunFailed
from gradmill.seeding import seeded
from gradmill.status import Status

log = logging.getLogger(__name__)

NAME = "data.build"
_FINGERPRINTED_BYTES, _FINGERPRINTED_SAMPLES = 2**30, 100_000
_VERSION = "v2-"  # starts the digests that came after release 0.1
_SLICE_ROWS = 2**16
_CHEAP_SAMPLE_BYTES = 2**16
_FIRST_TRIED = 32


class BuiltStorage(Storage):
    @property
    def layout(self) -> str:
        return "single"

    def fingerprints(self, known: Mapping[str, str]) -> dict[str, str]:
        built, mark = self._built, known.get(NAME)
        if mark and _VERSION not in mark and built.order is None and mark == self._uncollated()._old_fingerprint():
            return {NAME: mark}
        digest = xxhash.xxh3_128()
        digests.absorb(digest, built.order)
        for part in self._fingerprinted():
            digests.absorb(digest, digests.spelled_out(part))
        return {NAME: f"{len(built)}:{_VERSION}{digest.hexdigest()[:20]}"}

    def headers(self) -> Iterator[Header]:
        if len(self._built):
            hint = "A pair's columns are `input` and `target`; data.columns gives a tuple's items other names."
            yield Header("The dataset", self._names, hint)

    def plan(self, shard_rows: int, fingerprints: Mapping[str, str]) -> Iterator[Shard]:
        for mark in fingerprints.values():
            for start, count in ranges(len(self._built), shard_rows):
                yield Shard((Span(NAME, mark, start, count),))

    def read(self, shard: Shard, columns: list[str], planning: bool) -> Iterator[InputRows]:
        span, built = shard.spans[0], self._built
        if not built.is_stream and str(len(built)) != span.fingerprint.partition(":")[0]:
            raise RunFailed(f"data.build gives {len(built)} samples here, and another number on the driver.")
        names = {name: self._names[at] for name, at in match(columns, self._names, NAME).items()}
        start, end = span.start, span.start + span.rows
        while start < end:
            rows = self._block(start, min(end, start + _SLICE_ROWS), set(names.values()))
            late = {name: column for name, column in rows.columns.items() if name not in names.values()}
            rows.columns = {name: rows.columns[source] for name, source in names.items()} | late
            rows.ids = self.default_ids(span, start - span.start, rows.count)
            start += rows.count
            yield rows

    def default_ids(self, span: Span, start: int, count: int) -> pa.Array:
        """A sample's position in its dataset, whatever order a loader draws them in."""
        numbers = super().default_ids(span, start, count)
        return numbers if self._built.order is None else pa.array(self._built.order[numbers.to_numpy()])

    def is_worth_scanning(self, columns: list[str]) -> bool:
        """Loading every sample is slow, so labels that are indices already are checked by the workers instead."""
        if self.config.id is not None or self.config.keep or self._built.columns is not None:
            return True
        first = self._first[self._names[match(columns[:1], self._names, NAME)[columns[0]]]]
        has_names = isinstance(first[0] if isinstance(first, list) and first else first, str | Mapping)
        return has_names and not self.config.classes

    def is_worth_linking(self) -> bool:
        return self._built.columns is not None or size_of(self._first) <= _CHEAP_SAMPLE_BYTES

    @cached_property
    def _built(self) -> Built:
        return Built(self.config)

    @cached_property
    def _names(self) -> list[str]:
        return list(self._first if self._built.columns is None else self._built.columns)

    @cached_property
    def _first(self) -> Mapping[str, Any]:
        """The first sample that loads."""
        built, failures = self._built, []
        for row in range(1 if built.is_stream and self._known_layout else min(len(built), _FIRST_TRIED)):
            with seeded():
                ((sample, failure),) = built.samples([row])
            if not failure:
                return sample
            failures.append(failure)
        if failures:
            raise Refusal(f"The dataset from data.build cannot give its first samples: {failures[0]}")
        return {}

    def _block(self, start: int, end: int, names: set[str]) -> InputRows:
        if (columns := self._built.columns) is not None:
            taken = {name: frames.sliced(columns[name], start, end) for name in names}
            return InputRows(end - start, taken, nbytes=size_of(taken))
        rows, samples = InputRows(0, {}), []
        for sample, failure in self._samples(range(start, end)):
            if failure:
                rows.reject(rows.count, Status.ERROR, failure)
            samples.append(sample)
            rows.count, rows.nbytes = rows.count + 1, rows.nbytes + size_of(sample)
            if rows.nbytes >= WINDOW_BYTES // 4 and rows.count % self._step == 0:
                break
        rows.columns = from_samples(samples, names) | late_columns(samples, self._names)
        return rows

    @cached_property
    def _step(self) -> int:
        """How many samples are loaded at a time."""
        return min(max(WINDOW_BYTES // 4 // max(size_of(self._first), 1), 2), 32)

    def _samples(self, rows: range | list[int]) -> Iterator[tuple[Mapping[str, Any], str | None]]:
        for start in range(0, len(rows), self._step):
            with seeded():
                samples = self._built.samples(rows[start : start + self._step])
            yield from samples

    def _fingerprinted(self) -> Iterator[Any]:
        """All of a table. Of other datasets, every sample within the budget, or else evenly spaced ones."""
        built = self._built
        if built.columns is not None:
            for name, column in built.columns.items():
                yield name
                for start in range(0, len(built), _SLICE_ROWS):
                    yield frames.sliced(column, start, start + _SLICE_ROWS)
            return
        if built.is_stream:
            self._check_repeatable()
        rows = digests.spaced(len(built), size_of(self._first), _FINGERPRINTED_BYTES, _FINGERPRINTED_SAMPLES)
        yield from (sample for sample, _ in self._samples(rows))
        if len(rows) < len(built):
            log.info("A change to the dataset is noticed in %s of its %s samples.", f"{len(rows):,}", f"{len(built):,}")
            yield from digests.listed_labels(built.dataset)

    def _check_repeatable(self) -> None:
        passes = [xxhash.xxh3_128(), xxhash.xxh3_128()]
        for digest in passes:
            for sample, _ in self._samples(range(min(len(self._built), _FIRST_TRIED))):
                digests.absorb(digest, digests.spelled_out(sample))
        if passes[0].digest() != passes[1].digest():
            raise Refusal(
                "The IterableDataset from data.build gives other samples each time that it starts, so workers cannot "
                "share it. Turn its shuffling off, or give it a fixed seed."
            )

    def _uncollated(self) -> "BuiltStorage":
        storage = BuiltStorage(self.config, self.needs, None)
        storage._built = self._built.uncollated()
        return storage

    def _old_fingerprint(self) -> str:
        """As release 0.1 took it. That ignored a collate function, whose effect shows in the stored rows instead."""
        built, digest = self._built, hashlib.sha256()
        if built.columns is not None and not frames.is_frame(built.dataset):
            digests.absorb(digest, built.columns)
        elif built.columns is not None:
            records = [{str(name): cell for name, cell in row.items()} for row in frames.records(built.dataset)]
            for row in digests.spaced_as_in_release_0_1(len(records), size_of(records[0]) if records else 1):
                digests.absorb(digest, records[row])
        else:
            for sample, _ in self._samples(digests.spaced_as_in_release_0_1(len(built), size_of(self._first))):
                digests.absorb(digest, sample)
        return f"{len(built)}:{digest.hexdigest()[:20]}"
