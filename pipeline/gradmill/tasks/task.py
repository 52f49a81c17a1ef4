"""A task: a model, how rows become its batches, and one loss for each sample of a batch."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gradmill.data.config import DataConfig
from gradmill.data.facts import Facts
from gradmill.data.rows import InputRows
from gradmill.engine.results import Losses
from gradmill.engine.state import eager
from gradmill.errors import Refusal, is_resource_error, listed
from gradmill.status import Status
from gradmill.targets import explain
from gradmill.tasks import trial
from gradmill.tasks.batching.batch import TARGET, Batch, Fields, on_device
from gradmill.tasks.batching.collation import Collator
from gradmill.tasks.batching.grouping import groups
from gradmill.tasks.config import TaskConfig, data_needs
from gradmill.tasks.losses.forward import takes
from gradmill.tasks.losses.objective import Objective
from gradmill.tasks.models.loading import LoadedModel

log = logging.getLogger(__name__)

_CPU_TOKENS, _ACCELERATOR_TOKENS = 4096, 32768  # in a batch; the engine splits one further if memory is short
_TRIAL_ROWS, _TRIAL_TOKENS = 4, 12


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
        self.model, self.processor, self.user = loaded.module, loaded.processor, loaded.user_function
        self.device, self.dtype = loaded.device, loaded.dtype
        self.loss_dtype = torch.promote_types(self.dtype, torch.float32)
        self.collator = Collator(data, facts, config.kind, data_needs(None, config), self.model, self.processor)
        self.loss = Objective(config, self.user, self.collator, self.extra)
        self._dtypes: dict[tuple[tuple[str, str], ...], trial.Dtypes] = {}
        self._has_run = self._may_pad = False
        self._failure: Exception | None = None

    def batches(self, rows: InputRows) -> Iterator[tuple[list[int], Batch]]:
        """Each usable row once, with the positions in `rows` that a batch holds. The rest go to `rows.problems`."""
        if not rows.usable():
            return
        if not self._has_run:
            self._first_run(_scratch(rows))
        fields = self.collator.fields(rows)
        if not rows.usable():
            return
        dtypes = self._dtypes_for(fields, rows)
        budget = _CPU_TOKENS if self.device.type == "cpu" else _ACCELERATOR_TOKENS
        for group in groups(fields, rows.usable(), budget, self._may_pad):
            yield group, fields.batch(group, dtypes)

    def check(self, rows: InputRows) -> None:
        """Runs the model on a few of these rows, and refuses if the config cannot work."""
        rows = _scratch(rows)
        batches = [batch for _, batch in self.batches(rows)]
        if self._failure is not None and not self._has_run:
            raise Refusal(f"The model or its loss fails on the first samples: {explain(self._failure)}")
        faults = [message for _, (status, message) in sorted(rows.problems.items()) if status != Status.NO_TARGET]
        if len(faults) == rows.count >= min(self.facts.rows, 16):
            raise Refusal(f"None of the first {rows.count} samples can be used. In sample {rows.ids[0]}, {faults[0]}.")
        pair = next((batch.select_rows([0, 1]) for batch in batches if batch.row_count > 1), None)
        if pair is not None and self.user is not None:
            with _trying():
                self.loss(self.model, pair)

    def _first_run(self, rows: InputRows) -> None:
        """Learns from the model what collation needs. If no sample runs, the next rows try again."""
        fields = self.collator.fields(rows)
        usable = rows.usable()
        if self.config.kind == "classification":  # labels cannot be checked before the number of classes is known
            labels = fields.values[TARGET]
            fields.values[TARGET] = [np.zeros_like(label) for label in labels]
        if fields.padding:
            usable.sort(key=lambda row: abs(len(fields.values["input_ids"][row]) - _TRIAL_TOKENS))
        if self.loss.language is not None and usable:
            with _trying():
                self.loss.language.find_head(self.model, on_device(fields.batch(usable[:1], {}), self.device))
        found = self._trial(fields, usable)
        if found is None:
            return
        row, dtypes, result = found
        self._has_run = True
        if self.config.loss is not None:
            self.collator.read = self.loss.read
        if fields.padding and (self.config.kind == "causal_lm" or takes(self.model, "attention_mask")):
            with _trying():
                self._may_pad = trial.ignores_padding(partial(self.loss, self.model), fields, row, dtypes, self.dtype)
        if self.config.kind in ("classification", "multilabel") and result.output is not None:
            self.collator.outputs = self.loss.classification.classes or result.output[0].numel()
            self._check_classes(self.collator.outputs)
            if self.config.kind == "classification" and trial.are_probabilities(result.output) and not self.quiet:
                log.warning(
                    "The model's outputs look like probabilities, and cross-entropy takes logits. "
                    "Remove its last softmax, or set task.kind=custom with a criterion that fits."
                )
        if {"token_loss", "token_gradient"} & self.extra and result.tokens is None:
            raise Refusal(
                "token_loss and token_gradient need a target for each token: task.kind causal_lm or seq2seq, "
                "classification with a label at each position, or a task.loss that returns Losses with tokens."
            )

    def _trial(self, fields: Fields, rows: list[int]) -> tuple[int, trial.Dtypes, Losses] | None:
        """The first sample, and the types, with which the loss can be computed."""
        for row in rows[:_TRIAL_ROWS]:
            failures = []
            for dtypes in trial.dtype_choices(fields, row, self._floats(fields), self.collator.target_keys()):
                try:
                    with torch.set_grad_enabled(self.user is not None), eager():
                        result = self.loss(self.model, fields.batch([row], dtypes))
                        trial.check_backward(result, self.model)
                except Refusal:
                    raise
                except Exception as error:
                    if is_resource_error(error):  # the engine names a sample that is too large
                        return None
                    failures.append(error)
                else:
                    self._dtypes[self._kinds(fields, row)] = dtypes
                    return row, dtypes, result
            # A complaint about types comes from a choice that was wrong anyway.
            self._failure = self._failure or min(failures, key=lambda error: "type" in str(error))
        return None

    def _dtypes_for(self, fields: Fields, rows: InputRows) -> trial.Dtypes:
        usable, floats = rows.usable(), self._floats(fields)
        kinds = self._kinds(fields, usable[0])
        if kinds not in self._dtypes and self._has_run:
            self._trial(fields, usable)
        dtypes = self._dtypes.get(kinds, next(trial.dtype_choices(fields, usable[0], floats, [])))
        for key in (key for key, kind in kinds if kind == "f" and key not in dtypes):
            for row in (row for row in usable if not trial.is_whole(fields.values[key][row])):
                rows.reject(row, Status.BAD_INPUT, "the row holds a fraction where the model takes an index")
        return dtypes

    def _floats(self, fields: Fields) -> trial.Dtypes:
        """The type that each field has if it is a float. Targets are not rounded to half precision."""
        targets = self.collator.target_keys()
        keys = (key for key in fields.values if key not in fields.padding)
        return {key: self.loss_dtype if key in targets else self.dtype for key in keys}

    def _kinds(self, fields: Fields, row: int) -> tuple[tuple[str, str], ...]:
        return tuple((key, fields.kind(key, row)) for key in self._floats(fields))

    def _check_classes(self, outputs: int) -> None:
        facts, classes = self.facts, self.facts.classes
        for label, place in () if self.data.transform else facts.extreme_labels:
            if not 0 <= label < outputs:
                raise Refusal(
                    f"The label {label} of {place} is outside the model's classes, 0 to {outputs - 1}. If labels are "
                    "names, or count from 1, list them in data.classes. A label of -100 marks a row as having none."
                )
        if classes is None:
            return
        fits = len(classes) == outputs or (outputs == 1 and len(classes) == 2)
        if not fits and facts.class_rule == "data.classes":
            raise Refusal(f"data.classes lists {len(classes)} names, and the model has {outputs} outputs.")
        if not fits and len(classes) > outputs and not self.data.transform:
            name, place = facts.rarest_label
            raise Refusal(
                f"The data has {len(classes)} class names, and the model {outputs} outputs. The rarest is {name!r}, "
                f"in {place}. Mend the labels, or list the model's classes in data.classes."
            )
        if not self.quiet and (not fits or facts.class_rule.startswith("sorted")):
            log.warning(
                "The data names %d classes, and the model has %d outputs. They are numbered %s. "
                "If the model was trained with another order, set data.classes.",
                *(len(classes), outputs, listed((f"{name}={index}" for index, name in enumerate(classes)), 10)),
            )


def _scratch(rows: InputRows) -> InputRows:
    return replace(rows, columns=dict(rows.columns), problems=dict(rows.problems))


@contextmanager
def _trying() -> Iterator[None]:
    """For a trial whose failure only means that the plain, safe way is taken."""
    try:
        with torch.no_grad(), eager():
            yield
    except Refusal:
        raise
    except Exception as error:
        log.debug("A trial failed: %s", explain(error))
