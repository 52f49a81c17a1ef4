"""A few samples on the driver, which show what is wrong with a job before any worker starts."""

import logging
from dataclasses import dataclass, field

from gradmill.data.source import Source
from gradmill.errors import AuditFailed, Refusal, SampleTooLarge, is_out_of_memory
from gradmill.extraction.compute import Computer
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.sizes import model_bytes
from gradmill.status import Status
from gradmill.tasks.task import Task

log = logging.getLogger(__name__)
_ROWS = 4
_MOST_BYTES = 1 << 30  # of the model, or of a row: beyond it, a backward pass on the driver's CPU takes minutes


@dataclass
class Trial:
    slow_parameters: dict[str, str] = field(default_factory=dict)
    unused_parameters: list[str] = field(default_factory=list)
    other_bytes: int = 0  # of a row's extra and kept columns, on average


def run_trial(config: ExtractionConfig, source: Source, task: Task, gradient_bytes: int) -> Trial:
    if max(model_bytes(task.model), gradient_bytes) > _MOST_BYTES:
        log.info("The model is too large for a trial on the driver. The workers' first audits check it instead.")
        return Trial()
    try:
        task.check(source.head())
        return _compute(config, source, task)
    except AuditFailed as error:
        raise Refusal(str(error)) from None
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, SampleTooLarge) or is_out_of_memory(error):
            return Trial()  # a worker may have more memory
        raise


def _compute(config: ExtractionConfig, source: Source, task: Task) -> Trial:
    computer = Computer(config, task)
    computer.needs_audit = True
    head = source.head(64)
    usable = [row for indices, _ in task.batches(head) for row in indices]
    if not usable:
        return Trial()
    chosen = sorted(usable)[:_ROWS]
    window = source.head(chosen[-1] + 1)[chosen[0] :]
    rows = computer(window, computer.buffer(len(window)))
    good = max(rows.status.count(Status.OK), 1)
    extra = sum(cell.nbytes for cells in rows.extra.values() for cell in cells if cell is not None) // good
    kept = sum(column.nbytes for column in window.kept.values()) // len(window)
    return Trial(dict(computer.engine.slow_parameters), list(computer.engine.unused_parameters), extra + kept)
