"""Calls a model on a batch, and finds the tensor at which the input's gradient is taken."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradmill.spec import IGNORED
from gradmill.tasks.batching.batch import DECODER_LABELS
from gradmill.tasks.models.inspection import is_transformer, takes


def call_on_tensors(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    arguments = {key: value for key, value in batch.items() if not key.startswith("_")}
    positional = [arguments.pop(key) for key in sorted(filter(str.isdigit, arguments), key=int)]
    if len(positional) == 1 and is_transformer(model):
        arguments[str(model.main_input_name)] = positional.pop()
    return model(*positional, **arguments)


def call_on_tokens(model: nn.Module, batch: Mapping[str, Any]) -> Any:
    ids, labels = batch["input_ids"], batch.get(DECODER_LABELS)
    beside = ("attention_mask", "token_type_ids", "position_ids")
    options = {key: batch[key] for key in beside if key in batch and takes(model, key)}
    if not is_transformer(model):
        shifted = [] if labels is None else [labels[:, :-1].masked_fill(labels[:, :-1] == IGNORED, 0)]
        return model(ids, *shifted, **options)
    if takes(model, "use_cache"):
        options["use_cache"] = False
    if labels is not None:
        options["labels"] = labels.contiguous()  # the model makes its decoder's input from them
    with _padding_known(model, ids, batch.get("attention_mask")) as ids:
        return model(input_ids=ids, **options)


def logits_of(output: Any) -> Tensor:
    """The tensor among a model's outputs that the loss is taken of, in at least single precision."""
    if isinstance(output, Mapping) and ("logits" in output or "out" in output or len(output) == 1):
        output = output.get("logits", output.get("out", next(iter(output.values()))))
    elif isinstance(output, tuple | list) and output:
        output = getattr(output, "logits", output[0])
    output = getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise ValueError(
            f"the model returns a {type(output).__name__} with no `logits`; use task.kind=custom with task.criterion"
        )
    return widened(output)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@contextmanager
def _padding_known(model: Any, ids: Tensor, mask: Tensor | None) -> Iterator[Tensor]:
    """A decoder that classifies finds the last token by the padding id. If it has none, it is lent -1.

    No token has that id, so the batch need not be searched for a free one. The embedding is given 0 in its place.
    """
    config = model.config.get_text_config()
    if getattr(config, "pad_token_id", None) is not None or not hasattr(model, "score"):
        yield ids
        return
    config.pad_token_id = -1
    try:
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: args[0].clamp(min=0), prepend=True):
            yield ids if mask is None else ids.masked_fill(mask == 0, -1)
    finally:
        config.pad_token_id = None


class InputTap:
    """Makes the batch's floating-point inputs require a gradient or, if there are none, its tokens' embeddings."""

    def __init__(self, model: nn.Module, batch: dict[str, Any], keys: list[str]) -> None:
        self.model, self.batch = model, batch
        self.inputs = {key: batch[key] for key in keys if isinstance(batch.get(key), Tensor)}
        self.input: Tensor | None = None
        self.mask: Tensor | None = None
        self._hooks = ExitStack()

    def __enter__(self) -> "InputTap":
        floats = {key: value for key, value in self.inputs.items() if value.is_floating_point()}
        if floats:
            rows = [value.detach().reshape(len(value), -1) for value in floats.values()]
            self.input = torch.cat(rows, 1).requires_grad_()
            for (key, value), part in zip(floats.items(), self.input.split([each.shape[1] for each in rows], 1)):
                self.batch[key] = part.reshape(value.shape).clone()
        for module in () if floats else self.model.modules():
            if isinstance(module, nn.Embedding):
                self._hooks.enter_context(module.register_forward_hook(self._at_embedding))
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def found(self) -> tuple[Tensor, Tensor | None]:
        if self.input is None:
            raise ValueError("input_gradient needs floating-point inputs, or token ids that go to an nn.Embedding")
        return self.input, self.mask

    def _at_embedding(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if self.input is not None or not args:
            return None
        given, ids = args[0], self.inputs.get("input_ids", next(iter(self.inputs.values())))
        straight = given is ids or (given.numel() == ids.numel() and torch.equal(given.reshape(ids.shape), ids))
        may_be_turned = given is not ids and ids.ndim == 2 and given.shape == ids.T.shape  # sequence first
        turned = may_be_turned and torch.equal(given, ids.T)
        if turned and straight:
            turned = given.shape != ids.shape or given.stride() != ids.stride()
        elif not (turned or straight):
            return None
        rows = output.transpose(0, 1) if turned else output.reshape(*ids.shape, -1)
        self.input = rows if rows.requires_grad else rows.detach().requires_grad_()
        mask = self.batch.get("attention_mask")
        self.mask = mask.bool() if isinstance(mask, Tensor) and mask.shape == ids.shape else None
        return (self.input.transpose(0, 1) if turned else self.input.reshape(output.shape)).clone()
