"""`duplicates/`: samples whose gradients point the same way as another sample's, or as a query's."""

from functools import partial

import numpy as np
import pyarrow as pa

from gradmill.errors import readable
from gradmill.stages.executor import Executor
from gradmill.stages.output import Claim
from gradmill.stages.saved import saved_stage
from gradmill.stages.worker import Work, Worker
from gradmill.valuation.folder import DUPLICATES, ScoresFolder
from gradmill.valuation.gather import ids_at
from gradmill.valuation.plan import ScoringSpec
from gradmill.valuation.runs import Pair

_MOST_ROWS, _MOST_NUMBERS = 4096, 2**25  # of the range that a worker holds


def find_duplicates(folder: ScoresFolder, spec: ScoringSpec, pair: Pair, claim: Claim, executor: Executor) -> None:
    rows = spec.config.output.shard_rows or _range_rows(pair.train.manifest.width)
    ranges = spec.cut("duplicates", len(pair.train), rows)
    is_brief = spec.is_small and len(ranges) == 1
    executor.run(saved_stage("Looking for duplicates", claim, partial(_work, spec), ranges, is_brief=is_brief))
    results = [folder.read_arrays(part.result) for part in ranges]
    tables = []
    for role, run in (("train", pair.train), ("query", pair.query)):
        if run is None:
            continue
        samples, others, cosines = (
            np.concatenate([found[f"{role} {name}"] for found in results if found])
            for name in ("samples", "others", "cosines")
        )
        other_ids = ids_at(run, others)
        if pair.query is not None and pair.query.schema.field(0).type != pair.train.schema.field(0).type:
            other_ids = other_ids.cast(pa.string())  # one column holds the ids of both sets
        table = {"sample_id": ids_at(pair.train, samples), "other_id": other_ids}
        table |= {"other_set": pa.repeat(role, len(samples)), "cosine": cosines.astype(np.float64)}
        tables.append(pa.table(table))
    folder.write_table(DUPLICATES, 0, pa.concat_tables(tables).sort_by([("cosine", "descending")]))


def describe_cost(rows: int, queries: int, width: int, itemsize: int) -> str:
    pairs = rows * (rows - 1) // 2 + rows * queries
    ranges = -(-rows // _range_rows(width))
    read = (rows * (ranges + 3) // 2 + ranges * queries) * width * itemsize
    return (
        f"Duplicates: {pairs:,} pairs to compare, which takes {pairs * width:.2g} multiply-adds and reads about "
        f"{readable(read)}. Twice the rows cost four times as much."
    )


def _range_rows(width: int) -> int:
    return max(1, min(_MOST_ROWS, _MOST_NUMBERS // width))


def _work(spec: ScoringSpec, worker: Worker) -> Work:
    from gradmill.valuation.duplicate_pass import DuplicateWork  # here, so that the driver never waits for torch

    return DuplicateWork(spec, worker)
