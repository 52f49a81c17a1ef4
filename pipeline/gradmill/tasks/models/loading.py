"""Makes the model that a config describes, the same on every worker."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from gradmill.data.samples import seeded
from gradmill.errors import Refusal
from gradmill.targets import built
from gradmill.tasks.config import ModelConfig, TaskConfig
from gradmill.tasks.losses.custom import UserFunction
from gradmill.tasks.models.checkpoints import load_checkpoint
from gradmill.tasks.models.pretrained import load_adapter, load_pretrained, load_processor

log = logging.getLogger(__name__)


@dataclass
class LoadedModel:
    """All of a task that does not depend on the data, so that one worker can keep it for several datasets."""

    module: nn.Module
    processor: Any  # the tokenizer or the image processor, if there is one
    user_function: UserFunction | None  # the user's own criterion or loss
    device: torch.device
    dtype: torch.dtype


def load(model: ModelConfig, task: TaskConfig, device: str | torch.device = "cpu", quiet: bool = False) -> LoadedModel:
    """Puts the model on the device, in eval mode. With `quiet`, no warning is logged."""
    model.validate()
    task.validate()
    device, dtype = torch.device(device), getattr(torch, model.dtype)
    user_function = None
    if task.kind == "custom":
        key = "criterion" if task.loss is None else "loss"
        with seeded():
            user_function = UserFunction(f"task.{key}", getattr(task, key), task.per_sample)
        user_function.place(device, torch.promote_types(dtype, torch.float32))
    module = load_model(model, task.kind, quiet).to(device)
    return LoadedModel(module, load_processor(model, module), user_function, device, dtype)


def load_model(config: ModelConfig, kind: str, quiet: bool = False) -> nn.Module:
    """In eval mode, on the device where it was made."""
    dtype = getattr(torch, config.dtype)
    with seeded():
        model = load_pretrained(config, kind, dtype, quiet) if config.build is None else _built(config)
        if config.checkpoint is not None:
            load_checkpoint(model, config)
        elif not (config.build is None or config.build is model or quiet):
            log.warning(
                "model.checkpoint is not set. Unless model.build loads weights itself they are random, "
                "and the same on every worker."
            )
        if config.adapter is not None:
            model = load_adapter(model, config.adapter)
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.is_meta:
            raise Refusal(f"The parameter {name} has no values yet. Set model.checkpoint, or give its layer a size.")
    return model.eval()


def _built(config: ModelConfig) -> nn.Module:
    model = built(config.build, is_product=lambda given: isinstance(given, nn.Module))
    if not isinstance(model, nn.Module):
        raise Refusal(f"model.build returned a {type(model).__name__}, and must return a torch.nn.Module.")
    while isinstance(model, nn.DataParallel):  # each worker has one device
        model = model.module
    if isinstance(config.build, nn.Module) and config.dtype == dtype_of(model):
        return model  # its caller may have mixed precisions on purpose
    # Unlike `to(dtype)`, these leave complex tensors complex.
    cast = {"float32": model.float, "float64": model.double, "bfloat16": model.bfloat16, "float16": model.half}
    return cast[config.dtype]()


def dtype_of(model: nn.Module) -> str:
    """The name of the precision of a model's first weights."""
    dtypes = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
    return str(next(dtypes, torch.float32)).removeprefix("torch.")
