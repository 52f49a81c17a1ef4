"""The `task` section of a config, and what a task asks of the data."""

from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from gradmill.data.columns.optional import OPTIONAL_COLUMNS
from gradmill.data.config import Needs, check_choice
from gradmill.errors import Refusal
from gradmill.tasks.models.config import ModelConfig

KINDS = ("classification", "multilabel", "regression", "causal_lm", "seq2seq", "preference", "model", "custom")
LANGUAGE_KINDS = ("causal_lm", "seq2seq")
TEXT_KINDS = (*LANGUAGE_KINDS, "preference")  # whose targets are text too


@dataclass
class TaskConfig:
    kind: str = "classification"  # one of KINDS
    criterion: Any = None  # custom: the dotted name, or _target_, of criterion(output, target) -> one loss per sample
    per_sample: bool = False  # the criterion returns one number, so call it on each sample in turn
    loss: Any = None  # custom, with full control: loss(model, batch) -> one loss per sample
    margin: bool = False  # classification: the loss is TRAK's negative margin, log((1 - p) / p)
    chat_date: str | None = None  # the date for a chat template that writes today's; by default 2025-01-01
    seed: int = 0  # with a sample's id, it decides the random numbers that the model or the loss draws
    beta: float = 0.1  # preference: DPO's scale of the log-probability ratios
    reference: Any = None  # preference: DPO's reference, as a pretrained model, a checkpoint or a `model` section

    @property
    def takes_whole_batch(self) -> bool:
        """Whether the loss is given every column by its name."""
        return self.loss is not None or self.kind == "model"

    def validate(self) -> None:
        check_choice("task.kind", self.kind, KINDS)
        given = [key for key in ("criterion", "loss") if getattr(self, key) is not None]
        if self.kind == "custom" and len(given) != 1:
            raise Refusal("task.kind=custom takes either task.criterion or task.loss, and not both.")
        if self.kind != "custom" and (given or self.per_sample):
            key = given[0] if given else "per_sample"
            raise Refusal(f"task.{key} is set, but task.kind is {self.kind}, which has its own loss. Set it to custom.")
        if self.margin and self.kind != "classification":
            raise Refusal(f"task.margin is for classification, and task.kind is {self.kind}.")
        if self.kind != "preference" and (self.reference is not None or self.beta != TaskConfig.beta):
            raise Refusal(f"task.beta and task.reference are for preference, and task.kind is {self.kind}.")
        if not 0 < self.beta < float("inf"):
            raise Refusal(f"task.beta is {self.beta}, and must be a number above 0.")
        try:
            datetime.fromisoformat(self.chat_date or "2025-01-01")
        except (ValueError, TypeError):
            raise Refusal(f"task.chat_date is {self.chat_date!r}, and must be text such as 2025-01-01.") from None


def data_needs(model: ModelConfig | None, task: TaskConfig) -> Needs:
    """`model` is needed only to settle the classes, which a pretrained model may name."""
    is_transformer = model is not None and (model.build is None or hasattr(model.build, "main_input_name"))
    reads_tokens = task.kind in TEXT_KINDS or is_transformer or bool(model and model.processor)
    return Needs(
        target=task.kind not in ("causal_lm", "model", "custom"),
        classes=task.kind in ("classification", "multilabel", "model", "custom"),
        indices=task.kind == "classification",
        text=task.kind in TEXT_KINDS,
        all_columns=task.takes_whole_batch,
        optional=("input_ids", *OPTIONAL_COLUMNS) if reads_tokens else (),
        model_classes=partial(_model_classes, model),
    )


def _model_classes(model: ModelConfig | None) -> list[str] | None:
    if model is None or model.build is not None or model.fit_head:
        return None
    from gradmill.tasks.models.pretrained import Pretrained  # imports torch, which a config must not

    return Pretrained(model).class_names
