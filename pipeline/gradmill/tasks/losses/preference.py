"""The loss of a pair of answers: DPO for a language model, and the pairwise loss for a reward model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradmill.engine.results import Losses
from gradmill.tasks.batching.batch import REJECTED
from gradmill.tasks.losses.forward import call_on_tokens, logits_of
from gradmill.tasks.losses.language import Head, LanguageLoss
from gradmill.tasks.models.loading import LoadedModel


class PreferenceLoss:
    """A sample's `output` is two numbers: each answer's summed log-probability, or its reward."""

    def __init__(self, beta: float, loaded: LoadedModel, warn: Callable[[str], None]) -> None:
        self.beta, self.loaded, self.warn = beta, loaded, warn
        self._policy, self._reference = LanguageLoss(with_output=False), LanguageLoss(with_output=False)
        self._gives_rewards: bool | None = None

    @property
    def head(self) -> Head | None:
        return self._policy.head

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Losses:
        rejected = {key.removeprefix(REJECTED): value for key, value in batch.items() if key.startswith(REJECTED)}
        answers = [batch, rejected]
        if self._is_reward_model(model, batch):
            scores = torch.stack([logits_of(call_on_tokens(model, answer)).flatten() for answer in answers], 1)
            return Losses(-F.logsigmoid(scores[:, 0] - scores[:, 1]), output=scores)
        scores = _log_probabilities(self._policy, model, answers)
        with torch.no_grad(), self._reference_for(model) as reference:
            before = _log_probabilities(self._reference, reference, answers)
        gains = scores - before
        return Losses(-F.logsigmoid(self.beta * (gains[:, 0] - gains[:, 1])), output=scores)

    def find_head(self, model: nn.Module, batch: Mapping[str, Any]) -> None:
        if not self._is_reward_model(model, batch):
            self._policy.find_head(model, batch)
            with self._reference_for(model) as reference:
                self._reference.find_head(reference, batch)

    def _is_reward_model(self, model: nn.Module, batch: Mapping[str, Any]) -> bool:
        if self._gives_rewards is None:
            with torch.no_grad():
                output = logits_of(call_on_tokens(model, batch))
            if output.ndim < 3 and 1 < output.numel() // len(batch["input_ids"]) == output.shape[-1]:
                raise ValueError(f"a reward model gives one number for each text, and this gives {output.shape[-1]}")
            self._gives_rewards = output.numel() == len(batch["input_ids"])
        return self._gives_rewards

    @contextmanager
    def _reference_for(self, model: Any) -> Iterator[nn.Module]:
        """`task.reference`; or the model without its adapter; or a copy of the model, as at the start of training."""
        if self.loaded.reference is None and hasattr(model, "disable_adapter"):
            flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
            try:
                with model.disable_adapter():
                    yield model
            finally:
                for parameter, flag in flags:  # peft sets them as it switches the adapter
                    parameter.requires_grad_(flag)
            return
        if self.loaded.reference is None:
            self.warn(
                "task.reference is not set, so the model is its own reference. Every loss is then log 2, and the "
                "gradients are those of the first step of DPO."
            )
            self.loaded.reference = copy.deepcopy(model).requires_grad_(False)
        yield self.loaded.reference


def _log_probabilities(loss: LanguageLoss, model: nn.Module, answers: list[Mapping[str, Any]]) -> Tensor:
    return -torch.stack([loss.token_losses(model, answer)[0].sum(1) for answer in answers], 1)
