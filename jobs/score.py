"""`gradmill score`: values the samples of a finished run, on Ray workers."""

from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from gradmill.uris import join, redact
from gradmill.valuation.config import ScoreConfig

from .config import ClusterConfig
from .launch import launch
from .pool import Work, Worker, run_pool

if TYPE_CHECKING:
    from gradmill.valuation.plan import Piece, Spec
    from gradmill.valuation.session import Data

_WORKER_BYTES = 1500 * 10**6


@dataclass
class ScoreJob(ScoreConfig):
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def validate(self) -> None:
        super().validate()
        self.cluster.validate()


def main(argv: list[str]) -> None:
    launch("score", ScoreJob, score, argv or ["train=runs/digits"])  # the run of the default extraction


def score(job: ScoreJob, refresh: bool = False, data: "Data | None" = None) -> None:
    from gradmill.valuation.folder import REPORT, VALUES
    from gradmill.valuation.session import run_scoring

    manifest = run_scoring(job, partial(_execute, job.cluster), refresh, data).manifest
    path = redact(str(job.output.path))
    against = f" against {manifest['queries']:,} queries" if manifest["queries"] else ""
    damping = "" if manifest["damping"] is None else f", damping {manifest['damping']:g}"
    print(f"Scored {manifest['rows']:,} samples{against} (method {manifest['method']}{damping}).")
    if manifest["rows_left_out"] or manifest["queries_left_out"]:
        print(
            f"Left out because they have a status: {manifest['rows_left_out']:,} of the training rows "
            f"and {manifest['queries_left_out']:,} of the queries."
        )
    print(f"Report: {join(path, REPORT)}")
    print(f'Likeliest label errors: pandas.read_parquet("{join(path, VALUES)}").nlargest(20, "self_influence")')


def _execute(cluster: ClusterConfig, spec: "Spec", pieces: "list[Piece]") -> None:
    if spec.is_small and len(pieces) == 1 and not (cluster.address or cluster.worker_memory):
        from gradmill.valuation.session import in_process

        return in_process(spec, pieces)  # sooner than a worker could start
    work = Work(
        make_worker=partial(_make_worker, spec),
        items=pieces,
        on_result=lambda piece, result: None,  # a piece's files are its record
        rows=lambda piece: piece.rows,
        output=spec.config.output.path,
        footprint=_WORKER_BYTES,
    )
    run_pool(cluster, work)


def _make_worker(spec: "Spec", device: str, memory: int) -> Worker:
    from gradmill.valuation.worker import ScoreWorker  # here, so that the driver never waits for torch

    return ScoreWorker(spec, device, memory)
