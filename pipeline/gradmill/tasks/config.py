"""The `model` and `task` sections of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from gradmill.data.config import Needs, check_choice
from gradmill.errors import Refusal

KINDS = ("classification", "multilabel", "regression", "causal_lm", "seq2seq", "preference", "model", "custom")
LANGUAGE_KINDS = ("causal_lm", "seq2seq")
TEXT_KINDS = (*LANGUAGE_KINDS, "preference")  # whose targets are text too
DTYPES = ("float32", "float64", "bfloat16", "float16")

# Columns that change a model's loss, and so are read whenever the data has them.
CHAT_COLUMNS = ("tools", "documents", "chat_template_kwargs")
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
TOKEN_COLUMNS = ("attention_mask", "token_type_ids", "position_ids", "seq_lengths", "labels", *LOSS_MASKS)
UNSUPPORTED_COLUMNS = (
    "shift_labels",
    "decoder_input_ids",
    "decoder_attention_mask",
    "global_attention_mask",
    "bbox",
    "pixel_values",
)


@dataclass
class ModelConfig:
    build: Any = None  # a _target_ that returns an nn.Module; in Python, also the module; or:
    pretrained: str | None = None  # a Hugging Face name or folder
    adapter: str | None = None  # a PEFT adapter's name or folder
    checkpoint: str | None = None  # a state dict: .pt, .ckpt, .safetensors
    checkpoint_key: str | None = None  # which entry of the checkpoint holds the weights, if several could
    dtype: str = "float32"  # the precision of the computation: float32 | float64 | bfloat16 | float16
    processor: str | None = None  # a tokenizer's or image processor's name or folder; by default the model's own
    options: dict[str, Any] = field(default_factory=dict)  # for from_pretrained, for example revision or num_labels
    trust_pickle: bool = False  # let a checkpoint run the code in its pickle
    trust_remote_code: bool = False  # let a pretrained model run the code that comes with it

    def validate(self) -> None:
        if self.build is not None and self.pretrained is not None:
            raise Refusal("Set either model.build or model.pretrained, and not both.")
        if self.build is None and self.pretrained is None and self.adapter is None:
            raise Refusal("No model is set. Set model.build, as in {_target_: my_models.Net}, or model.pretrained.")
        if self.build is not None and not (isinstance(self.build, str | Mapping) or callable(self.build)):
            raise Refusal("model.build must name what builds the model, as in {_target_: my_models.Net}.")
        if self.build is not None and self.options:
            raise Refusal("model.options is for model.pretrained. Put a built model's arguments beside its _target_.")
        if own := sorted({"dtype", "torch_dtype", "trust_remote_code", "weights_only"} & set(self.options)):
            raise Refusal(f"model.options cannot set {own[0]}: use model.dtype, trust_remote_code or trust_pickle.")
        check_choice("model.dtype", self.dtype, DTYPES)


@dataclass
class TaskConfig:
    kind: str = "classification"  # one of KINDS
    criterion: Any = None  # custom: the dotted name, or _target_, of criterion(output, target) -> one loss per sample
    per_sample: bool = False  # the criterion returns one number, so call it on each sample in turn
    loss: Any = None  # custom, with full control: loss(model, batch) -> one loss per sample
    margin: bool = False  # classification: the loss is TRAK's negative margin, log((1 - p) / p)
    chat_date: str | None = None  # the date for a chat template that writes today's; by default 2025-01-01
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
        optional=("input_ids", *CHAT_COLUMNS, *TOKEN_COLUMNS, *UNSUPPORTED_COLUMNS) if reads_tokens else (),
        model_classes=partial(_model_classes, model),
    )


def _model_classes(model: ModelConfig | None) -> list[str] | None:
    if model is None or model.build is not None:
        return None
    from gradmill.tasks.models.pretrained import Pretrained  # imports torch, which a config must not

    return Pretrained(model).class_names
