"""What can be asked of a model or its processor without running it."""

import inspect
from typing import Any

from torch import nn


def is_transformer(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def is_tokenizer(processor: Any) -> bool:
    return hasattr(processor, "convert_ids_to_tokens")


def unwrapped(model: Any) -> Any:
    """The model beneath an adapter and `torch.compile`."""
    inner = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model
    return getattr(inner, "_orig_mod", inner)


def takes(model: nn.Module, keyword: str) -> bool:
    inner = unwrapped(model)
    if schema := getattr(inner.forward, "schema", None):  # TorchScript
        return any(argument.name == keyword for argument in schema.arguments)
    return keyword in inspect.signature(inner.forward).parameters


def has_head(model: nn.Module, head: str) -> bool:
    """Whether it is a transformer for that task, as in `TokenClassification`."""
    return is_transformer(model) and type(unwrapped(model)).__name__.endswith(f"For{head}")
