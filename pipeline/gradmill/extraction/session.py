"""The driver's side of an extraction, whatever runs its shards."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Self

import numpy as np

from gradmill import uris
from gradmill.errors import Refusal, RunFailed, listed
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.messages import Assignment, ShardResult, WorkerSpec, too_many_errors
from gradmill.extraction.plan import Plan, output_folder, parameter_notes, plan
from gradmill.extraction.previous import allowed_errors, state_of
from gradmill.extraction.worker import ShardWorker
from gradmill.schemas import decode_schema
from gradmill.status import Status
from gradmill.store.folder import Folder
from gradmill.store.health import describe_statuses, failure_examples, readable
from gradmill.store.ledger import Ledger
from gradmill.store.lock import Lock, holder, locked_by
from gradmill.store.manifest import MANIFEST, Manifest
from gradmill.store.mean import mean_gradient
from gradmill.store.writer import PartFormat

log = logging.getLogger(__name__)


@dataclass
class Summary:
    path: str  # without credentials
    manifest: Manifest
    computed: int  # the rows that this call computed
    seconds: float

    def __str__(self) -> str:
        manifest = self.manifest
        size = readable(sum(part.bytes for part in manifest.parts.values()))
        lines = [f"{manifest.rows:,} rows ({describe_statuses(manifest.statuses)}), {size}, in {self.path}"]
        if self.computed:
            rate = self.computed / max(self.seconds, 1e-9)
            digits = 0 if rate >= 100 else 2
            lines.append(f"Computed {self.computed:,} rows in {self.seconds:.1f} s: {rate:,.{digits}f} rows a second.")
        else:
            lines.append("Nothing to compute: the run is up to date.")
        if manifest.statuses.keys() - {Status.OK.value}:
            lines.append(f"`gradmill status {self.path}` shows why some rows have no gradient.")
        if manifest.truncated:
            lines.append(f"{manifest.truncated:,} samples were truncated (data.max_length).")
        if manifest.mean_gradient_norm is not None:
            lines.append(f"Norm of the mean gradient: {manifest.mean_gradient_norm:.6g}")
        if uris.is_uri(self.path):
            return "\n".join([*lines, f'Read it with: gradmill.open_run("{self.path}").to_pandas()'])
        return "\n".join([*lines, f'Read it with: pandas.read_parquet("{self.path}")'])


class Extraction:
    """Inside a `with` block: give each of `pending` to a ShardWorker, `record` the results, and `finish`.

    A run that is up to date has nothing pending, takes no lock, and changes no byte.
    """

    plan: Plan

    def __init__(self, config: ExtractionConfig) -> None:
        self._config = config
        self._held = ExitStack()
        self._ledger: Ledger | None = None
        self._computed = 0

    def __enter__(self) -> Self:
        folder = output_folder(self._config)
        self._make_plan(folder)
        self.pending: list[Assignment] = []
        self._started = time.monotonic()
        if self.plan.up_to_date:
            return self
        with ExitStack() as held:
            lock = held.enter_context(Lock(folder))
            # Meanwhile another run may have come and gone, or a dead run's worker may have finished its part.
            if state_of(folder.entries(), folder.read(MANIFEST)) != self.plan.folder_state:
                self.plan = plan(self._config)
            if not self.plan.up_to_date:
                self._begin(lock)
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._held:
            if self._ledger is None:
                return
            if error is not None:
                self._ledger.note("stopped", str(error) or type(error).__name__)
            try:
                self._ledger.save()
            except RunFailed as failure:  # the parts speak for themselves, and the first error matters more
                log.debug("The manifest could not be saved: %s", failure)

    def record(self, result: ShardResult) -> None:
        manifest, part = self.plan.manifest, result.part
        if self._ledger is None or part.name not in manifest.pending:
            return  # a shard that ran twice
        manifest.out_of_memory_events += result.out_of_memory_events
        for phase, seconds in result.seconds.items():
            manifest.seconds[phase] = round(manifest.seconds[phase] + seconds, 6)
        slow = {name: node for name, node in result.slow_parameters.items() if name not in manifest.slow_parameters}
        manifest.slow_parameters |= slow
        for note in parameter_notes(slow, []):
            log.warning("%s", note)
        self._ledger.add(part)
        self._computed += part.rows
        self._errors += part.statuses.get(Status.ERROR, 0)
        self._check_errors()

    def note_retry(self, assignment: Assignment, reason: str, out_of_memory: bool = False) -> None:
        if self._ledger is not None:
            self.plan.manifest.retries += 1
            self.plan.manifest.out_of_memory_events += out_of_memory
            self._ledger.note("retry", f"{assignment}: {reason}")
            self._ledger.save_if_due()

    def finish(self, seconds: float | None = None) -> Summary:
        """`seconds` is how long the workers worked; by default, the time since the block began."""
        folder, manifest = self.plan.folder, self.plan.manifest
        seconds = time.monotonic() - self._started if seconds is None else seconds
        if self._ledger is not None:
            if unfinished := [*manifest.pending, *manifest.damaged(folder.entries())]:
                raise RunFailed(f"{folder} lacks {listed(unfinished)}. The same command writes what is missing.")
            self._check_errors()
            if not manifest.statuses.get(Status.OK):
                examples = "".join(f"\n  sample {example}" for example in failure_examples(folder, manifest))
                raise RunFailed(f"No sample has a gradient: {describe_statuses(manifest.statuses)}.{examples}")
            mean = mean_gradient(folder, manifest)
            manifest.mean_gradient_norm = None if mean is None else _norm(mean)
            self._ledger.finish()
            self._ledger = None
        return Summary(str(folder), manifest, self._computed, seconds)

    def _make_plan(self, folder: Folder) -> None:
        if folder.is_local and (other := holder(folder)):  # before the model is loaded
            raise locked_by(folder, other)
        try:
            self.plan = plan(self._config)
            self.plan.check_room()
        except Refusal:
            if other := holder(folder):  # what was refused may be another run's work in progress
                raise locked_by(folder, other) from None
            raise

    def _begin(self, lock: Lock) -> None:
        manifest, output = self.plan.manifest, self._config.output
        for note in parameter_notes({}, manifest.unused_parameters):  # the trial's engine has named the slow ones
            log.warning("%s", note)
        if self.plan.obsolete:
            log.info("Deleting parts that are damaged, out of date or overwritten: %s", listed(self.plan.obsolete))
        self._ledger = Ledger(self.plan.folder, manifest, lock)
        self._ledger.begin(self.plan.obsolete)
        self.pending = [Assignment(name, shard) for name, shard in self.plan.pending.items()]
        self._errors = manifest.statuses.get(Status.ERROR, 0)
        self.worker_spec = WorkerSpec(
            config=_for_workers(self._config),
            facts=manifest.facts,
            identity=manifest.identity,
            weights=manifest.fingerprints["weights"],
            lock_token=lock.token,
            part_format=PartFormat(
                decode_schema(manifest.schema), manifest.width, manifest.dtype, output.compression, with_mean=True
            ),
            row_bytes=self.plan.row_bytes,
            most_rows=max((assignment.rows for assignment in self.pending), default=1),
            allowed_errors=allowed_errors(self._config, self.plan.rows),
        )

    def _check_errors(self) -> None:
        if self._errors > self.worker_spec.allowed_errors:
            examples = failure_examples(self.plan.folder, self.plan.manifest, Status.ERROR)
            raise too_many_errors(self._errors, self._config.output.max_error_share, examples)


def extract_in_process(config: ExtractionConfig, device: str = "cpu", memory: int | None = None) -> Summary:
    """A whole extraction in this process, with no Ray."""
    with Extraction(config) as run:
        if run.pending:
            worker = ShardWorker(run.worker_spec, device, memory)
            for assignment in run.pending:
                run.record(worker(assignment))
        return run.finish()


def _norm(vector: np.ndarray) -> float:
    scale = float(max(vector.max(), -vector.min()))  # so that squares neither overflow nor vanish
    return scale and scale * float(np.linalg.norm(np.divide(vector, scale, out=vector)))


def _for_workers(config: ExtractionConfig) -> ExtractionConfig:
    """With paths that mean the same in any working directory. A name that is no local path may be a hub's."""
    model = config.model
    local: dict[str, Any] = {}
    for key in ("pretrained", "adapter", "processor", "checkpoint"):
        if (name := getattr(model, key)) and os.path.exists(path := uris.absolute(name)):
            local[key] = path
    return ExtractionConfig(
        replace(model, **local),
        replace(config.data, path=config.data.path and uris.absolute(config.data.path)),
        config.task,
        config.gradient,
        replace(config.output, path=uris.absolute(str(config.output.path))),
    )
