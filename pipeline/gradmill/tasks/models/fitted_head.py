"""Gives a backbone a linear head for the data's own classes, in place of its last linear layer."""

import safetensors.torch
import torch
from torch import nn

from gradmill import uris
from gradmill.errors import Refusal
from gradmill.tasks.models.config import FittedModelConfig, ModelConfig
from gradmill.tasks.models.inspection import is_transformer


def last_linear(model: nn.Module) -> tuple[str, nn.Linear]:
    layers = [(name, module) for name, module in model.named_modules() if name and isinstance(module, nn.Linear)]
    if not layers:
        raise Refusal("model.fit_head replaces the model's last nn.Linear, and this model holds none.")
    return layers[-1]


def install_head(model: nn.Module, config: ModelConfig) -> None:
    """The rest of the model is frozen: it was not trained on this data, so by default only the head is scored."""
    if not isinstance(config, FittedModelConfig):
        raise Refusal("model.fit_head belongs to `gradmill value`. Run that, or take the key out.")
    name, old = last_linear(model)
    head = nn.Linear(old.in_features, config.head_classes)
    if config.head_file is not None:
        filesystem, path = uris.resolve(config.head_file)
        with filesystem.open_input_file(path) as file:
            head.load_state_dict(safetensors.torch.load(file.read()))
    dtype = old.weight.dtype if old.weight.is_floating_point() else torch.float32
    model.requires_grad_(False)
    model.set_submodule(name, head.to(old.weight.device, dtype))
    if is_transformer(model):
        model.config.num_labels = config.head_classes  # type: ignore[union-attr]
