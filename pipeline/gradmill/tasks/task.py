"""A task: a model, how rows become its batches, and one loss for each sample of a batch."""

import logging
import threading
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gradmill.data.config import DataConfig
from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows
from gradmill.errors import Refusal
from gradmill.status import Status
from gradmill.targets import explain
from gradmill.tasks.batching.batch import TARGET, Batch, Fields
from gradmill.tasks.batching.bounds import Bound
from gradmill.tasks.batching.collation import Collator
from gradmill.tasks.batching.grouping import Budget, groups, has_mask
from gradmill.tasks.classes import check_classes, check_logits
from gradmill.tasks.config import TaskConfig
from gradmill.tasks.dtypes import reject_inexact
from gradmill.tasks.losses.objective import Objective
from gradmill.tasks.models.inspection import is_transformer, takes
from gradmill.tasks.models.loading import LoadedModel
from gradmill.tasks.trial import Success, Trials, trying

log = logging.getLogger(__name__)

_TRIAL_TOKENS = 12


@dataclass
class Encoded:
    """Rows as arrays, and what was known of the model when they were checked."""

    fields: Fields
    has_run: bool
    bounds: tuple[Bound, ...]
    truncated: int


class Task:
    """`facts` come from `Source.describe`, and `extra` is `output.extra`. A `quiet` task logs no warnings."""

    def __init__(
        self,
        loaded: LoadedModel,
        config: TaskConfig,
        data: DataConfig,
        facts: Facts,
        extra: Collection[str] = (),
        quiet: bool = False,
    ) -> None:
        self.config, self.data, self.facts, self.extra, self.quiet = config, data, facts, set(extra), quiet
        self.loaded, self.model, self.processor = loaded, loaded.module, loaded.processor
        self.user, self.device, self.dtype = loaded.user_function, loaded.device, loaded.dtype
        self.budget = Budget.of(self.device, sum(parameter.numel() for parameter in self.model.parameters()))
        self.collator = Collator(data, facts, config, self.model, self.processor, self._warn_of_model)
        self.loss = Objective(config, loaded, self.collator, self.extra, self._warn_of_model)
        self._trials = Trials(loaded, self.loss)
        self._has_run = self._may_pad = False
        self._encoding = threading.Lock()  # a tokenizer cannot serve two threads at once

    def encode(self, rows: InputRows) -> Encoded:
        """Tokenizes and checks the rows. It never runs the model, so another thread may do it ahead of `batches`."""
        with self._encoding:
            has_run, bounds, truncated = self._has_run, self._trials.bounds, rows.truncated
            fields = self.collator.fields(rows) if rows.usable() else Fields()
        for bound in bounds:
            bound.enforce(fields, rows)
        return Encoded(fields, has_run, bounds, rows.truncated - truncated)

    def batches(self, rows: InputRows, encoded: Encoded | None = None) -> Iterator[tuple[list[int], Batch]]:
        """Each usable row once, with the positions in `rows` that a batch holds. The rest go to `rows.problems`."""
        if rows.usable() and not self._has_run:
            self._first_run(_scratch(rows))
        if encoded is None or encoded.has_run != self._has_run:
            rows.truncated -= encoded.truncated if encoded else 0
            encoded = self.encode(rows)
        fields, usable = encoded.fields, rows.usable()
        if not usable:
            return
        if self._has_run and not self._trials.has_tried(fields, usable[0]):
            self._trials.first_success(fields, rows, usable)
        for bound in self._trials.bounds[len(encoded.bounds) :]:
            bound.enforce(fields, rows)
        dtypes = self._trials.dtypes_for(fields, usable[0])
        floats = [key for key in fields.values if key not in fields.padding and fields.kind(key, usable[0]) == "f"]
        reject_inexact(fields, rows, [key for key in floats if key not in dtypes])
        ids = rows.ids.to_numpy(zero_copy_only=False)
        for group in groups(fields, rows.usable(), self.budget, self._may_pad):
            batch = fields.batch(group, dtypes)
            batch.sample_ids, batch.task_seed = ids[group], self.config.seed
            yield group, batch

    def check(self, rows: InputRows) -> None:
        """Runs the model on a few of these rows, and refuses if the config cannot work."""
        rows = _scratch(rows)
        batches = [batch for _, batch in self.batches(rows)]
        if self._trials.failure is not None and not self._has_run:
            message = f"The model or its loss fails on the first samples: {explain(self._trials.failure)}"
            if is_transformer(self.model) and self.config.loss is None:
                message = (
                    f"{message.rstrip('.')}. If task.kind={self.config.kind} does not fit this model, set "
                    "task.kind=custom with task.loss, and data.collate if its batches need more than stacking."
                )
            raise Refusal(message)
        faults = [message for _, (status, message) in sorted(rows.problems.items()) if status != Status.NO_TARGET]
        if len(faults) == rows.count >= min(self.facts.rows, 16):
            raise Refusal(f"None of the first {rows.count} samples can be used. In sample {rows.ids[0]}, {faults[0]}.")
        pair = next((batch.select_rows([0, 1]) for batch in batches if batch.row_count > 1), None)
        if pair is not None and self.user is not None:
            with trying():
                self._trials.losses(pair)

    def _first_run(self, rows: InputRows) -> None:
        """Learns from the model what collation needs. If no sample runs, the next rows try again."""
        fields, order = self.encode(rows).fields, rows.usable()
        if not order:
            return
        if self.config.kind == "classification":  # labels cannot be checked before the number of classes is known
            labels = fields.values[TARGET]
            fields.values[TARGET] = [None if label is None else np.zeros_like(label) for label in labels]
        if fields.padding:
            ids = fields.values["input_ids"]
            order.sort(key=lambda row: (not has_mask(fields, row), abs(len(ids[row]) - _TRIAL_TOKENS)))
        self._trials.find_head(fields, order[0])
        for bound in self._trials.bounds:
            bound.enforce(fields, rows)
        success = self._trials.first_success(fields, rows, order)
        if success is None:
            return
        tokens = self.collator.tokens
        if (
            tokens
            and fields.padding
            and (self.config.kind in ("causal_lm", "preference") or takes(self.model, "attention_mask"))
        ):
            self._may_pad = self._trials.ignores_padding(fields, success, tokens.limit)
        with self._encoding:
            self._settle(success)
            self._has_run = self.loss.has_checked_labels = True

    def _settle(self, success: Success) -> None:
        output = success.losses.output
        if self.config.takes_whole_batch:
            self.collator.read = self.loss.read
        if (
            self.config.kind in ("classification", "multilabel")
            and output is not None
            and not self.collator.has_choices
        ):
            self.collator.outputs = self.loss.classification.classes or output[0].numel()
            warn = log.debug if self.loaded.has_fitted_head else self._warn
            check_classes(self.facts, self.collator.outputs, bool(self.data.transform), warn)
            if self.config.kind == "classification":
                check_logits(output, self._warn)
        if {"token_loss", "token_gradient"} & self.extra and success.losses.tokens is None:
            raise Refusal(
                "token_loss and token_gradient need a target for each token: task.kind causal_lm or seq2seq, "
                "classification with a label at each position, or a task.loss that returns Losses with tokens."
            )

    def _warn(self, message: str) -> None:
        if not self.quiet and message not in self.loaded.logged:
            self.loaded.logged.add(message)
            log.warning("%s", message)

    def _warn_of_model(self, message: str) -> None:
        if message not in self.loaded.warnings:
            self.loaded.warnings.append(message)
            self._warn(message)


def _scratch(rows: InputRows) -> InputRows:
    return replace(rows, columns=dict(rows.columns), problems=dict(rows.problems))
