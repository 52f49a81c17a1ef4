"""`gradmill extract`: per-sample gradients to Parquet, on Ray workers."""

import logging
from functools import partial
from typing import TYPE_CHECKING

from .config import ExtractJob
from .launch import launch
from .pool import Work, run_pool

if TYPE_CHECKING:
    from gradmill.extraction.session import Extraction, Summary

log = logging.getLogger(__name__)
_PROCESS_BYTES = 10**9  # Python, Ray and torch, and room for chunks and the writer's buffers


def main(argv: list[str]) -> None:
    launch("extract", ExtractJob, extract, argv, example="digits")


def extract(job: ExtractJob) -> "Summary":
    from gradmill.extraction.session import Extraction

    with Extraction(job) as run:
        if run.pending:
            log.info(f"Computing {run.plan.pending_rows:,} of {run.plan.rows:,} rows (shards: {len(run.pending):,})")
        summary = run.finish(run_pool(job.cluster, work_of(run)) if run.pending else None)
    print(summary)
    return summary


def work_of(run: "Extraction") -> Work:
    from gradmill.extraction.worker import ShardWorker

    return Work(
        make_worker=partial(ShardWorker, run.worker_spec),
        items=run.pending,
        on_result=lambda assignment, result: run.record(result),
        on_retry=run.note_retry,
        rows=lambda assignment: assignment.rows,
        output=run.plan.config.output.path,
        footprint=_PROCESS_BYTES + 3 * run.plan.model_bytes,  # the weights, the audit's gradient, and activations
    )
