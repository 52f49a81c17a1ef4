"""Makes the model that a config describes, the same on every worker."""

import logging

import torch
from torch import nn

from gradmill.data.samples import seeded
from gradmill.errors import Refusal
from gradmill.targets import instantiate
from gradmill.tasks.config import ModelConfig
from gradmill.tasks.models.checkpoints import load_checkpoint
from gradmill.tasks.models.pretrained import load_adapter, load_pretrained

log = logging.getLogger(__name__)


def load_model(config: ModelConfig, kind: str, quiet: bool = False) -> nn.Module:
    """On the CPU, in eval mode."""
    dtype = getattr(torch, config.dtype)
    with seeded():
        model = load_pretrained(config, kind, dtype, quiet) if config.build is None else _built(config)
        if config.checkpoint is not None:
            load_checkpoint(model, config)
        elif config.build is not None and not quiet:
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
    model = instantiate(config.build)
    if not isinstance(model, nn.Module):
        raise Refusal(f"model.build returned a {type(model).__name__}, and must return a torch.nn.Module.")
    while isinstance(model, nn.DataParallel):  # each worker has one device
        model = model.module
    # Unlike `to(dtype)`, these leave complex tensors complex.
    cast = {"float32": model.float, "float64": model.double, "bfloat16": model.bfloat16, "float16": model.half}
    return cast[config.dtype]().cpu()
