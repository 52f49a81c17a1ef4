"""The pass that scores a range of training rows against the queries, and writes its part of `values/`."""

from functools import lru_cache

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gradmill.engine.devices import free_memory
from gradmill.errors import RunFailed
from gradmill.stages.output import Claim
from gradmill.stages.worker import Worker
from gradmill.store.reader import Run
from gradmill.valuation import algebra
from gradmill.valuation.blocks import BlockWork
from gradmill.valuation.folder import VALUES, ScoresFolder
from gradmill.valuation.plan import RowRange, ScoringSpec, scored_width
from gradmill.valuation.predictions import with_predictions

_MOST_QUERIES = 4096  # in a block


class ScoreWork(BlockWork):
    def __init__(self, spec: ScoringSpec, claim: Claim, worker: Worker) -> None:
        super().__init__(spec, worker)
        self.claim, self.folder = claim, ScoresFolder(claim.path)
        self.memory = min(worker.memory or 2**31, free_memory(torch.device(self.device)))
        # With one checkpoint and one block of queries, which is the usual case, each is prepared once.
        self._whitener = lru_cache(1)(self._load_whitener)
        self._queries = lru_cache(1)(self._load_queries)

    def __call__(self, part: RowRange) -> dict[str, np.ndarray]:
        table, usable, factor = self._scalars(part)
        own = self._zeros(part.rows)
        sums = self._zeros(len(self.spec.group_names), part.rows)
        layers = self._zeros(len(self.pairs[0].train.layout))
        columns = torch.from_numpy(np.flatnonzero(usable)).to(self.device)
        groups = torch.from_numpy(self.spec.groups).to(self.device)
        found: dict[str, list[Tensor]] = {"helpful": [], "helpful_rows": [], "harmful": [], "harmful_rows": []}
        blocks = self._query_blocks(part)
        for first, last in blocks:
            tile = torch.zeros(last - first, part.rows, dtype=self.dtype, device=self.device)
            for checkpoint, pair in enumerate(self.pairs):
                for positions, block in self.blocks(pair.train, part.start, part.stop):
                    places = positions - part.start
                    rows = self.narrowed(block, pair.train)
                    if first == 0:
                        own.index_add_(0, places, self._self_influence(rows, checkpoint), alpha=pair.weight)
                    if first == 0 and checkpoint == 0 and pair.train.manifest.row_form.has_slices:
                        layers += _layer_squares(block, pair.train)
                    if last > first:
                        scores = self._queries(checkpoint, first, last) @ self._normalized(rows).T
                        _add_columns(tile, places, scores, pair.weight)
                    self.worker.progress(len(rows) // (len(blocks) * len(self.pairs)))
            if factor is not None:
                tile *= factor.to(tile.dtype)
            for group in groups[first:last].unique():
                members = groups[first:last] == group
                sums[group] += (tile if members.all() else tile[members]).sum(0)
            tile = tile if usable.all() else tile[:, columns]
            for side, largest in (("helpful", True), ("harmful", False)):
                scores, places = tile.topk(min(self.config.top_k, len(columns)), dim=1, largest=largest)
                found[side].append(scores)
                found[f"{side}_rows"].append(columns[places] + part.start)
        if not (own.isfinite().all() and sums.isfinite().all()):
            raise RunFailed(f"Overflow in {part}: the gradients are too large. Extract with output.dtype=float64.")
        self._write_values(part, table, usable, own if factor is None else own * factor, sums)
        results = {name: torch.cat(parts) for name, parts in found.items()} | {"layers": layers}
        return {name: tensor.cpu().numpy() for name, tensor in results.items()}

    def _scalars(self, part: RowRange) -> tuple[pa.Table, np.ndarray, Tensor | None]:
        """The columns that `values` starts with, which rows have a gradient at every checkpoint, and TRAK's factor."""
        first = self.pairs[0].train
        names = ["sample_id", "loss", "grad_norm", *first.manifest.keep]
        tables = [
            pair.train.rows(part.start, part.stop, names if pair.train is first else ["loss", "grad_norm"])
            for pair in self.pairs
        ]
        numbers = {name: np.stack([table[name].to_numpy() for table in tables]) for name in ("loss", "grad_norm")}
        table = tables[0]
        for name, stacked in numbers.items():
            table = table.set_column(names.index(name), name, pa.array(stacked.mean(0)))
        usable = ~np.isnan(numbers["loss"]).any(0)
        if self.config.method != "trak":
            return table, usable, None
        # The loss is the negative margin, so its sigmoid is 1 - p.
        missed = torch.from_numpy(numbers["loss"]).to(self.device, torch.float64).sigmoid().nan_to_num()
        weights = missed.new_tensor([pair.weight for pair in self.pairs])
        return table, usable, weights @ missed / weights.sum()

    def _write_values(self, part: RowRange, table: pa.Table, usable: np.ndarray, own: Tensor, sums: Tensor) -> None:
        table = with_predictions(table, self.pairs[0].train, part.start, part.stop)
        table = table.append_column("self_influence", pa.array(own.cpu().numpy()))
        if len(self.spec.queries):
            means = sums.cpu().numpy() / np.bincount(self.spec.groups)[:, None]
            table = table.append_column("value", pa.array(means.max(0)))
            if self.config.query_group is not None:
                best = pa.array(self.spec.group_names, pa.string()).take(means.argmax(0))
                table = table.append_column("best_group", best)
        self.claim.check(self.folder)
        self.folder.write_table(VALUES, part.index, table.filter(usable))

    def _self_influence(self, rows: Tensor, checkpoint: int) -> Tensor:
        if self.config.preconditioned:
            return algebra.whitened_squares(rows, self._whitener(checkpoint))
        return algebra.row_norms(rows).square()

    def _query_blocks(self, part: RowRange) -> list[tuple[int, int]]:
        """As many queries at a time as leave room for their scores, and for the next block while it loads."""
        width = max(scored_width(self.config, pair.train) for pair in self.pairs)
        count = len(self.spec.queries)
        fitting = self.memory // (6 * self.dtype.itemsize * (width + part.rows))
        size = max(1, int(self.share * min(fitting, count, _MOST_QUERIES)))
        return [(first, min(first + size, count)) for first in range(0, count, size)] or [(0, 0)]

    def _load_whitener(self, checkpoint: int) -> Tensor:
        return torch.from_numpy(self.folder.read_arrays(self.spec.whitener_of(checkpoint))["whitener"]).to(self.device)

    def _load_queries(self, checkpoint: int, first: int, last: int) -> Tensor:
        """These usable queries, in the form whose plain product with a training row is the score."""
        run = self.pairs[checkpoint].query
        assert run is not None
        wanted = self.spec.queries[first:last]
        blocks = []
        for positions, block in self.blocks(run, int(wanted[0]), int(wanted[-1]) + 1):
            kept = torch.isin(positions, torch.from_numpy(wanted).to(self.device))
            rows = self._normalized(self.narrowed(block[kept], run))
            blocks.append(
                algebra.precondition(rows, self._whitener(checkpoint)) if self.config.preconditioned else rows
            )
            self.worker.progress(0)
        return torch.cat(blocks)

    def _normalized(self, rows: Tensor) -> Tensor:
        return algebra.divide_rows(rows, algebra.row_norms(rows)) if self.config.method == "cosine" else rows

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.float64, device=self.device)


def _add_columns(tile: Tensor, places: Tensor, scores: Tensor, weight: float) -> None:
    first, last = int(places[0]), int(places[-1])
    if last - first + 1 == len(places):
        tile[:, first : last + 1].add_(scores, alpha=weight)
    else:
        tile.index_add_(1, places, scores, alpha=weight)


def _layer_squares(block: Tensor, run: Run) -> Tensor:
    slices = (block[:, entry.offset : entry.offset + entry.size] for entry in run.layout)
    return torch.stack([torch.linalg.vector_norm(each, dim=1).double().square().sum() for each in slices])
