"""What a loss function hands to the engine, and what the engine hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradmill.errors import Refusal


@dataclass
class Losses:
    """One loss for each sample, with what the extra columns need. A loss function may return the bare tensor."""

    per_sample: Tensor  # [B]
    output: Tensor | None = None  # [B, ...], the model's outputs
    input: Tensor | None = None  # [B, ...], requires grad: where `input_gradient` is taken
    input_mask: Tensor | None = None  # [B, T], the real positions of a padded `input` [B, T, ...]
    tokens: Tensor | None = None  # [B, T], each target token's loss; their mean is `per_sample`
    token_mask: Tensor | None = None  # [B, T], the tokens that count; a sample with none gets `no_target`


LossFunction = Callable[[nn.Module, Any], Tensor | Losses]


@dataclass
class Result:
    """One row for each sample, in the batch's order. A row whose status is not `ok` holds NaN.

    `extra` has one tensor for each sample, or None where it has a status: `output` and `input_gradient` flattened,
    `param_norms` [parameters], `token_loss` [tokens], `token_gradient` [tokens, dim] or, as norms, [tokens].
    """

    loss: Tensor  # [B]
    norm: Tensor  # [B]
    gradient: Tensor | None  # [B, width]; None for norms alone
    status: list[str]
    error: list[str | None]
    extra: dict[str, list[Tensor | None]] = field(default_factory=dict)
    param_norms: Tensor = field(default_factory=lambda: torch.empty(0))  # [B, parameters], in float64
    seed: int | None = None  # from which the samples drew their random numbers, if they drew any


def loss_vector(losses: object, count: int | None = None) -> Tensor:
    if not isinstance(losses, Tensor):
        raise Refusal(f"The losses must be a tensor with one number for each sample, not a {type(losses).__name__}.")
    if losses.ndim == 0 and count == 1:  # `squeeze()` took the axis of the samples too
        return losses[None]
    if losses.ndim == 0:
        raise Refusal(
            'The loss is one number for the whole batch, but each sample needs its own. Use reduction="none"; in a '
            "job, a criterion that cannot do so takes task.per_sample=true."
        )
    if losses.numel() != len(losses) or count not in (None, len(losses)):
        raise Refusal(
            f"The losses have the shape {list(losses.shape)}, not one number for each of {count or 'the'} samples. "
            'Use reduction="none", then average over each sample\'s own outputs: losses.view(batch_size, -1).mean(1).'
        )
    return losses if losses.ndim == 1 else losses.reshape(len(losses))
