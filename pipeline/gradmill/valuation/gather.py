"""Joins what the workers left for each range of rows, one at a time and in a fixed order. It needs no torch."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.linalg import get_lapack_funcs

from gradmill.errors import RunFailed
from gradmill.stages.saved import WORK
from gradmill.status import Status
from gradmill.store.reader import Run
from gradmill.valuation.folder import NEIGHBORS, ScoresFolder
from gradmill.valuation.plan import RowRange, ScoringSpec
from gradmill.valuation.runs import Pair


def store_whitener(
    folder: ScoresFolder, spec: ScoringSpec, checkpoint: int, train: Run, ranges: list[RowRange]
) -> None:
    moments = (found["moment"] for found in _results(folder, ranges))
    total = next(moments)
    for moment in moments:
        total += moment
    total /= train.manifest.statuses[Status.OK]
    whitener, ridge = _whitener(total, spec.config.chosen_damping)
    folder.write_arrays(spec.whitener_of(checkpoint), {"whitener": whitener, "ridge": ridge})
    for part in ranges:
        folder.delete(f"{WORK}/{part.result}")


def write_neighbors(folder: ScoresFolder, spec: ScoringSpec, pair: Pair, ranges: list[RowRange]) -> None:
    if pair.query is None:
        return
    helpful, helpful_rows = _leaders(folder, spec, ranges, "helpful", sign=1)
    harmful, harmful_rows = _leaders(folder, spec, ranges, "harmful", sign=-1)
    ranks = np.arange(1, helpful.shape[1] + 1, dtype=np.int32)
    table = {
        "query_id": ids_at(pair.query, np.repeat(spec.queries, 2 * len(ranks))),
        "sample_id": ids_at(pair.train, np.hstack([helpful_rows, harmful_rows]).ravel()),
        "score": np.hstack([helpful, harmful], dtype=np.float64).ravel(),
        "rank": np.tile(np.concatenate([ranks, -ranks]), len(spec.queries)),
    }
    folder.write_table(NEIGHBORS, 0, pa.table(table))


def layer_squares(folder: ScoresFolder, train: Run, ranges: list[RowRange]) -> dict[str, float]:
    """The squared norms of the training gradients, summed for each layer. Empty where the run cannot tell."""
    squares = np.zeros(len(train.layout))
    if train.manifest.row_form.has_slices:
        for found in _results(folder, ranges):
            squares += found["layers"]
    elif "param_norms" in train.manifest.extra:
        for batch in train.batches(["param_norms"]):
            squares += np.square(batch[0].flatten().to_numpy().reshape(-1, len(squares)), dtype=np.float64).sum(0)
    layers: dict[str, float] = {}
    for entry, square in zip(train.layout, squares):
        name = entry.name.rpartition(".")[0] or entry.name
        layers[name] = layers.get(name, 0.0) + float(square)
    return layers if squares.any() else {}


def _whitener(moment: np.ndarray, damping: float) -> tuple[np.ndarray, float]:
    """The lower-triangular W with W.T @ W = inverse(moment + ridge), and that ridge. Overwrites `moment`."""
    mean_eigenvalue = float(moment.diagonal().mean(dtype=np.float64))
    if not np.finfo(moment.dtype).tiny < mean_eigenvalue < np.inf:
        raise RunFailed(
            f"The training gradients are all zero, or too small or too large to square in {moment.dtype}. "
            "Check gradient.params, or extract with output.dtype=float64."
        )
    moment /= mean_eigenvalue
    moment[np.diag_indices_from(moment)] += damping
    cholesky, invert = get_lapack_funcs(("potrf", "trtri"), (moment,))
    factor, failed = cholesky(moment.T, overwrite_a=True)  # LAPACK's upper triangle is NumPy's lower one
    if failed:
        raise RunFailed(f"The second moment cannot be inverted with a damping of {damping:g}. Raise damping.")
    inverse = invert(factor, overwrite_c=True)[0].T
    inverse *= mean_eigenvalue**-0.5
    return inverse, damping * mean_eigenvalue


def _leaders(folder: ScoresFolder, spec: ScoringSpec, ranges: list[RowRange], side: str, sign: int) -> list[np.ndarray]:
    """Each query's top_k scores on one side, the most extreme first, and the training rows that have them."""
    best: list[np.ndarray] = []
    for found in _results(folder, ranges):
        new = [found[side], found[f"{side}_rows"]]
        both = [np.hstack(halves) for halves in zip(best, new)] or new
        order = np.argsort(-sign * both[0], axis=1, kind="stable")[:, : spec.config.top_k]
        best = [np.take_along_axis(array, order, axis=1) for array in both]
    return best


def _results(folder: ScoresFolder, ranges: list[RowRange]) -> Iterator[dict[str, np.ndarray]]:
    return (folder.read_arrays(part.result) for part in ranges)


def ids_at(run: Run, positions: np.ndarray) -> pa.Array:
    wanted, order = np.unique(positions, return_inverse=True)
    found, start = [], 0
    for batch in run.batches(["sample_id"]):
        first, last = np.searchsorted(wanted, [start, start + len(batch)])
        found.append(batch[0].take(wanted[first:last] - start))
        start += len(batch)
    return pc.take(pa.concat_arrays(found), order)
