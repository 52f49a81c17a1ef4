"""The `model` section of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradmill.data.config import check_choice
from gradmill.errors import Refusal

DTYPES = ("float32", "float64", "bfloat16", "float16")


@dataclass
class ModelConfig:
    build: Any = None  # a _target_ that returns an nn.Module; in Python, also the module; or:
    pretrained: str | None = None  # a Hugging Face name or folder
    adapter: str | None = None  # a PEFT adapter's name or folder
    checkpoint: str | None = None  # a state dict: .pt, .ckpt, .safetensors
    checkpoint_key: str | None = None  # which entry of the checkpoint holds the weights, if several could
    dtype: str = "float32"  # the precision of the computation: float32 | float64 | bfloat16 | float16
    processor: Any = None  # a tokenizer or an image processor, or its name or folder; by default the model's own
    options: dict[str, Any] = field(default_factory=dict)  # for from_pretrained, for example revision or num_labels
    trust_pickle: bool = False  # let a checkpoint run the code in its pickle
    trust_remote_code: bool = False  # let a pretrained model run the code that comes with it
    fit_head: bool = False  # for `value`: first fits a linear head to the data's own classes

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
        if self.fit_head and self.adapter is not None:
            raise Refusal(
                "model.fit_head is for a plain backbone. Leave model.adapter out, or merge it into the model."
            )


@dataclass
class FittedModelConfig(ModelConfig):
    """What `value` makes of a config with `fit_head`."""

    head_classes: int = 0
    head_file: str | None = None  # None until the head is fitted
