"""The work on one shard: source -> batch -> engine -> writer."""

import time
from collections.abc import Iterator
from concurrent.futures import Future

from torch import Tensor

from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows
from gradmill.data.sources import open_source
from gradmill.errors import Refusal, RunFailed, is_out_of_memory
from gradmill.extraction.compute import Computer, Progress, no_progress
from gradmill.extraction.messages import Assignment, ShardResult, WorkerSpec, too_many_errors
from gradmill.extraction.sizes import model_bytes, window_rows
from gradmill.status import Status
from gradmill.store.folder import Folder
from gradmill.store.health import readable
from gradmill.store.lock import is_held_by
from gradmill.store.manifest import part_key
from gradmill.store.parts import recover
from gradmill.store.rows import OutputRows
from gradmill.store.writer import PartWriter
from gradmill.tasks import fingerprints
from gradmill.tasks.models.loading import load
from gradmill.tasks.task import Task

_FIRST_STEP = 16
_OVERHEAD = 96 << 20  # a window of input, and a row group of the other columns


class ShardWorker:
    """Loads the model once. `memory` is the bytes of host memory that it may use in all."""

    def __init__(self, spec: WorkerSpec, device: str = "cpu", memory: int | None = None) -> None:
        config = spec.config
        self._spec = spec
        self._folder = Folder(str(config.output.path))
        self._source = open_source(config.data, facts=Facts.from_json(spec.facts))
        task = Task(
            load(config.model, config.task, device, True),
            config.task,
            config.data,
            self._source.facts,
            config.output.extra,
            True,
        )
        if fingerprints.of_weights(task.model) != spec.weights:
            raise Refusal(
                "A worker loaded other weights than the driver did. The checkpoint changed during the run, differs "
                "between nodes, or model.build gives other weights each time."
            )
        if memory is not None and device == "cpu":
            memory -= model_bytes(task.model)
        self._memory = memory
        self._window_rows = min(window_rows(spec.row_bytes, memory), spec.most_rows)
        if memory is not None and device == "cpu":
            held = (3 * self._window_rows + 4) * spec.row_bytes  # two buffers, a batch out of order, and the mean
            memory = max(memory - held - _OVERHEAD, memory // 4, 1 << 24)
        self._computer = Computer(config, task, memory if device == "cpu" else None)
        self._buffers = self._allocate()
        self._step = min(self._window_rows, _FIRST_STEP) if config.output.extra else self._window_rows
        self._largest_row = spec.row_bytes

    def __call__(self, assignment: Assignment, progress: Progress = no_progress) -> ShardResult:
        name, key = assignment.name, part_key(self._spec.identity, assignment.shard.to_json())
        if self._folder.exists(name) and (part := recover(self._folder, name, key)):
            return ShardResult(part)  # an earlier attempt died between finishing it and saying so
        computer, engine = self._computer, self._computer.engine
        computer.progress, computer.needs_audit, computer.seconds = progress, True, 0.0
        events_before, started = engine.out_of_memory_events, time.perf_counter()
        truncated = errors = 0
        waited = 0.0
        writes: list[Future[None]] = []
        with PartWriter(self._folder, name, key, self._spec.part_format) as writer:
            for window in self._windows(assignment):
                if len(writes) == len(self._buffers):
                    waiting_since = time.perf_counter()
                    writes.pop(0).result()
                    waited += time.perf_counter() - waiting_since
                self._buffers.reverse()
                rows = computer(window, self._buffers[0])
                self._pace(rows)
                truncated += window.truncated
                errors += rows.status.count(Status.ERROR)
                if errors > self._spec.allowed_errors:
                    row = list(rows.status).index(Status.ERROR)
                    example = f"{window.ids[row].as_py()!r}: {rows.error[row]}"
                    raise too_many_errors(errors, self._spec.config.output.max_error_share, [example])
                writes.append(writer.write(rows))
            reading = time.perf_counter() - started - waited - computer.seconds
            part = writer.commit(truncated, check=lambda: self._check_commit(assignment, writer))
        seconds = {"read": reading, "compute": computer.seconds, "write": writer.seconds}
        return ShardResult(part, seconds, engine.out_of_memory_events - events_before, dict(engine.slow_parameters))

    def shrink(self) -> None:
        """After a worker was killed on the shard that comes next."""
        self._computer.engine.shrink()
        self._window_rows = max(1, self._window_rows // 2)
        self._buffers.clear()
        self._buffers = self._allocate()

    def _windows(self, assignment: Assignment) -> Iterator[InputRows]:
        for window in self._source.read(assignment.shard, self._window_rows):
            start = 0
            while start < len(window):
                piece = window[start : start + self._step]
                start += len(piece)
                yield piece

    def _pace(self, rows: OutputRows) -> None:
        """Extra columns can grow with a sample's length, so windows grow only as the rows seen so far allow."""
        if rows.extra:
            longest = sum(
                max((cell.nbytes for cell in cells if cell is not None), default=0) for cells in rows.extra.values()
            )
            self._largest_row = max(self._largest_row, longest)
            self._step = min(4 * self._step, window_rows(self._largest_row, self._memory))

    def _allocate(self) -> list[Tensor]:
        try:
            return [self._computer.buffer(self._window_rows) for _ in range(2)]
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        raise RunFailed(
            f"A worker has no room for {2 * self._window_rows} rows of {readable(self._spec.row_bytes)}. Raise "
            "cluster.worker_memory, set gradient.form=sketch, or select fewer parameters with gradient.params."
        )

    def _check_commit(self, assignment: Assignment, writer: PartWriter) -> None:
        if writer.rows != assignment.rows:
            raise RunFailed(f"{assignment} was planned with {assignment.rows} rows, and {writer.rows} were read.")
        # A worker can outlive its driver, and the next run may have other settings.
        if not is_held_by(self._folder, self._spec.lock_token):
            raise RunFailed(
                f"This run no longer holds {self._folder}, or this worker sees another folder of that name."
            )
