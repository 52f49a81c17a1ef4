"""Does one piece of scoring at a time, on one device: streams its rows, and writes its own results."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gradmill.errors import RunFailed
from gradmill.store.reader import Run
from gradmill.valuation import algebra
from gradmill.valuation.folder import VALUES, ScoresFolder
from gradmill.valuation.plan import Piece, Spec, scored_width
from gradmill.valuation.runs import open_pairs

_BLOCK_ROWS = 1024  # smaller row groups are joined, because thin matrix products are slow
_BLOCK_NUMBERS = 2**23
_MOST_QUERIES = 4096  # in a block


class ScoreWorker:
    def __init__(self, spec: Spec, device: str = "cpu", memory: int = 2**31) -> None:
        self.spec, self.config, self.device = spec, spec.config, device
        self.dtype: torch.dtype = getattr(torch, spec.dtype)
        self.folder = ScoresFolder(str(self.config.output.path))
        self.pairs = open_pairs(self.config)
        self.memory = memory if device == "cpu" else min(memory, torch.cuda.mem_get_info(device)[0])
        # With one checkpoint and one block of queries, which is the usual case, each is prepared once.
        self._whitener = lru_cache(1)(self._load_whitener)
        self._queries = lru_cache(1)(self._load_queries)
        self._fold = lru_cache(1)(algebra.Fold)
        self._progress: Callable[[int], None] = lambda rows: None

    def shrink(self) -> None:
        self.memory //= 2

    def __call__(self, piece: Piece, progress: Callable[[int], None] = lambda rows: None) -> None:
        self._progress = progress
        results = self._score(piece) if piece.moment_of is None else self._moment(piece, piece.moment_of)
        # Written last, so that it marks the piece as done.
        arrays = {name: tensor.cpu().numpy() for name, tensor in results.items()}
        self.folder.write_arrays(self.spec.result_of(piece), arrays)

    def _moment(self, piece: Piece, checkpoint: int) -> dict[str, Tensor]:
        run = self.pairs[checkpoint].train
        width = scored_width(self.config, run)
        total = torch.zeros(width, width, dtype=self.dtype, device=self.device)
        for _, block in self._blocks(run, piece.start, piece.stop):
            rows = self._prepare(block, run)
            if self.config.moment == "balanced":
                rows = algebra.divide_rows(rows, algebra.row_norms(rows).sqrt())
            algebra.add_moment(total, rows)
            self._progress(len(rows))
        return {"moment": total}

    def _score(self, piece: Piece) -> dict[str, Tensor]:
        table, usable, factor = self._scalars(piece)
        own = self._zeros(piece.rows)
        sums = self._zeros(len(self.spec.group_names), piece.rows)
        layers = self._zeros(len(self.pairs[0].train.layout))
        columns = torch.from_numpy(np.flatnonzero(usable)).to(self.device)
        groups = torch.from_numpy(self.spec.groups).to(self.device)
        found: dict[str, list[Tensor]] = {"helpful": [], "helpful_rows": [], "harmful": [], "harmful_rows": []}
        blocks = self._query_blocks(piece)
        for first, last in blocks:
            tile = torch.zeros(last - first, piece.rows, dtype=self.dtype, device=self.device)
            for checkpoint, pair in enumerate(self.pairs):
                for positions, block in self._blocks(pair.train, piece.start, piece.stop):
                    places = positions - piece.start
                    rows = self._prepare(block, pair.train)
                    if first == 0:
                        own.index_add_(0, places, self._self_influence(rows, checkpoint), alpha=pair.weight)
                    if first == 0 and checkpoint == 0 and pair.train.manifest.form == "full":
                        layers += _layer_squares(block, pair.train)
                    if last > first:
                        scores = self._queries(checkpoint, first, last) @ self._normalized(rows).T
                        _add_columns(tile, places, scores, pair.weight)
                    self._progress(len(rows) // (len(blocks) * len(self.pairs)))
            if factor is not None:
                tile *= factor.to(tile.dtype)
            for group in groups[first:last].unique():
                members = groups[first:last] == group
                sums[group] += (tile if members.all() else tile[members]).sum(0)
            tile = tile if usable.all() else tile[:, columns]
            for side, largest in (("helpful", True), ("harmful", False)):
                scores, places = tile.topk(min(self.config.top_k, len(columns)), dim=1, largest=largest)
                found[side].append(scores)
                found[f"{side}_rows"].append(columns[places] + piece.start)
        if not (own.isfinite().all() and sums.isfinite().all()):
            raise RunFailed(f"Overflow in {piece}: the gradients are too large. Extract with output.dtype=float64.")
        self._write_values(piece, table, usable, own if factor is None else own * factor, sums)
        return {name: torch.cat(parts) for name, parts in found.items()} | {"layers": layers}

    def _scalars(self, piece: Piece) -> tuple[pa.Table, np.ndarray, Tensor | None]:
        """The columns that `values` starts with, which rows have a gradient at every checkpoint, and TRAK's factor."""
        first = self.pairs[0].train
        names = ["sample_id", "loss", "grad_norm", *first.manifest.keep]
        tables = [
            pair.train.rows(piece.start, piece.stop, names if pair.train is first else ["loss", "grad_norm"])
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

    def _write_values(self, piece: Piece, table: pa.Table, usable: np.ndarray, own: Tensor, sums: Tensor) -> None:
        table = table.append_column("self_influence", pa.array(own.cpu().numpy()))
        if len(self.spec.queries):
            means = sums.cpu().numpy() / np.bincount(self.spec.groups)[:, None]
            table = table.append_column("value", pa.array(means.max(0)))
            if self.config.query_group is not None:
                best = pa.array(self.spec.group_names, pa.string()).take(means.argmax(0))
                table = table.append_column("best_group", best)
        self.folder.write_table(VALUES, piece.index, table.filter(usable))

    def _self_influence(self, rows: Tensor, checkpoint: int) -> Tensor:
        if self.config.preconditioned:
            return algebra.whitened_squares(rows, self._whitener(checkpoint))
        return algebra.row_norms(rows).square()

    def _query_blocks(self, piece: Piece) -> list[tuple[int, int]]:
        """As many queries at a time as leave room for their scores, and for the next block while it loads."""
        width = max(scored_width(self.config, pair.train) for pair in self.pairs)
        size = int(np.clip(self.memory // (6 * self.dtype.itemsize * (width + piece.rows)), 1, _MOST_QUERIES))
        count = len(self.spec.queries)
        return [(first, min(first + size, count)) for first in range(0, count, size)] or [(0, 0)]

    def _load_whitener(self, checkpoint: int) -> Tensor:
        return torch.from_numpy(self.folder.read_arrays(self.spec.whitener_of(checkpoint))["whitener"]).to(self.device)

    def _load_queries(self, checkpoint: int, first: int, last: int) -> Tensor:
        """These usable queries, in the form whose plain product with a training row is the score."""
        run = self.pairs[checkpoint].query
        assert run is not None
        wanted = self.spec.queries[first:last]
        blocks = []
        for positions, block in self._blocks(run, int(wanted[0]), int(wanted[-1]) + 1):
            kept = torch.isin(positions, torch.from_numpy(wanted).to(self.device))
            rows = self._normalized(self._prepare(block[kept], run))
            blocks.append(
                algebra.precondition(rows, self._whitener(checkpoint)) if self.config.preconditioned else rows
            )
            self._progress(0)
        return torch.cat(blocks)

    def _prepare(self, block: Tensor, run: Run) -> Tensor:
        width = scored_width(self.config, run)
        return block if block.shape[1] == width else self._fold(block.shape[1], width, self.device)(block)

    def _normalized(self, rows: Tensor) -> Tensor:
        return algebra.divide_rows(rows, algebra.row_norms(rows)) if self.config.method == "cosine" else rows

    def _blocks(self, run: Run, start: int, stop: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The gradients of the rows in a range that have one, with their positions in the run."""
        waiting: list[tuple[np.ndarray, np.ndarray]] = []
        for _, valid, matrix in run.gradient_rows(start, stop):
            waiting.append((start + np.flatnonzero(valid), matrix))
            start += len(valid)
            count = sum(len(matrix) for _, matrix in waiting)
            if count and (start >= stop or count >= _BLOCK_ROWS or count * run.manifest.width >= _BLOCK_NUMBERS):
                positions, rows = (torch.from_numpy(np.concatenate(a) if a[1:] else a[0]) for a in zip(*waiting))
                waiting = []
                yield positions.to(self.device), rows.to(self.device, self.dtype)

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
    return torch.stack([torch.linalg.vector_norm(part, dim=1).double().square().sum() for part in slices])
