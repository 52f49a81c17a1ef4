"""Questions that a plan asks of the model: what it is, and how it does on a few samples."""

import logging
from dataclasses import dataclass, field

from torch import nn

from gradmill.engine.layout import Layout
from gradmill.errors import AuditFailed, Refusal, SampleTooLarge, is_out_of_memory
from gradmill.extraction.compute import RowMaker
from gradmill.extraction.faults import suspecting
from gradmill.extraction.preconditioning import preconditioner_fingerprint
from gradmill.extraction.response import calls_of, responses
from gradmill.extraction.setup import Setup
from gradmill.extraction.sizes import model_bytes
from gradmill.stages.worker import Worker
from gradmill.status import Status
from gradmill.store.manifest import Parameter
from gradmill.tasks import fingerprints

log = logging.getLogger(__name__)
_ROWS = 4
_BATCH_ROWS = 256  # on an accelerator, of samples that are not tokens
_MOST_BYTES = 1 << 30  # of the model, or of a row: beyond it, a backward pass on the driver's CPU takes minutes


@dataclass
class ModelDescription:
    layout: list[Parameter]
    fingerprints: dict[str, str]
    weights: int  # how many numbers the model has
    bytes: int
    warnings: list[str]


@dataclass
class Trial:
    slow_parameters: dict[str, str] = field(default_factory=dict)
    unused_parameters: list[str] = field(default_factory=list)
    other_bytes: int = 0  # of a row's extra and kept columns, on average
    batch_rows: int | None = None  # how many rows fill a batch on an accelerator
    responses: dict[str, list[float]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def describe_model(setup: Setup, stored: list[Parameter], worker: Worker) -> ModelDescription:
    """A library may rename a parameter between its releases. It then keeps the name in the `stored` layout."""
    loaded, spec = setup.model_on(worker), setup.config.gradient.spec
    selected = Layout.select(loaded.module, spec.params, spec.exclude, spec.last)
    layout = [Parameter.of(entry) for entry in selected]
    present = {name for name, _ in loaded.module.named_parameters(remove_duplicate=False)}
    renamed = {now.name: before.name for now, before in zip(layout, stored) if now.name != before.name}
    same_shapes = [entry.shape for entry in layout] == [entry.shape for entry in stored]
    if same_shapes and present.isdisjoint(renamed.values()):
        layout = stored
    else:
        renamed = {}
    marks = fingerprints.of_model(loaded, setup.config.model.build is not None, renamed)
    if mark := preconditioner_fingerprint(setup.config, loaded.module, selected, layout, marks["weight values"]):
        marks["preconditioner"] = mark
    weights = sum(parameter.numel() for parameter in loaded.module.parameters())
    return ModelDescription(layout, marks, weights, model_bytes(loaded.module), list(loaded.warnings))


def run_trial(setup: Setup, gradient_bytes: int, worker: Worker) -> Trial:
    """Shows what is wrong with a job before anything is written."""
    task = setup.task_on(worker)[1]
    if is_too_large_for_the_driver(task.model, gradient_bytes, worker):
        log.info("The model is too large for a trial on the driver. The workers' first audits check it instead.")
        return Trial()
    try:
        return _first_rows(setup, worker)
    except AuditFailed as error:
        raise Refusal(str(error)) from None
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, SampleTooLarge) or is_out_of_memory(error):
            return Trial()  # the work itself names the sample, and does the other shards
        raise


def is_too_large_for_the_driver(model: nn.Module, gradient_bytes: int, worker: Worker) -> bool:
    return worker.is_driver and max(model_bytes(model), gradient_bytes) > _MOST_BYTES


def _first_rows(setup: Setup, worker: Worker) -> Trial:
    maker = RowMaker(setup, worker)
    task, head = maker.task, maker.source.head()
    for span in setup.faults.cut(head) if setup.faults.suspects else ():
        if len(span) == 1:
            maker(head[span.start : span.stop], maker.buffer(1))
    with suspecting(head, head.usable(), worker.devices):
        task.check(head)
        batches = list(task.batches(head[:]))
    if not (usable := sorted(row for rows, _ in batches for row in rows)[:_ROWS]):
        return Trial()

    window, maker.needs_audit = head[usable[0] : usable[-1] + 1], True
    with calls_of(task.model) as calls:
        rows = maker(window, maker.buffer(len(window)))
    trial = Trial(dict(maker.engine.slow_parameters), list(maker.engine.unused_parameters))
    trial.warnings = list(task.loaded.warnings)
    extra = sum(cell.nbytes for cells in rows.extra.values() for cell in cells if cell is not None)
    trial.other_bytes = extra // max(rows.status.count(Status.OK), 1)
    trial.other_bytes += sum(column.nbytes for column in window.kept.values()) // len(window)
    if worker.device != "cpu":
        tokens = sum(batch["input_ids"].numel() for _, batch in batches if "input_ids" in batch)
        count = sum(len(rows) for rows, _ in batches)
        trial.batch_rows = max(1, task.budget.tokens * count // tokens) if tokens else _BATCH_ROWS
    if calls and setup.config.model.build is not None:
        trial.responses = responses(task.model, calls[0])
    return trial
