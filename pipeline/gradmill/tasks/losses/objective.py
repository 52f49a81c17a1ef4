"""One loss for each sample of a batch, by the task's kind."""

from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradmill.engine.results import Losses
from gradmill.errors import Refusal
from gradmill.tasks.batching.batch import TARGET, on_device
from gradmill.tasks.batching.collation import Collator
from gradmill.tasks.config import LANGUAGE_KINDS, TaskConfig
from gradmill.tasks.losses import built_in
from gradmill.tasks.losses.custom import UserFunction, Watched
from gradmill.tasks.losses.forward import InputTap, call_on_tensors, call_on_tokens, logits_of
from gradmill.tasks.losses.language import LanguageLoss
from gradmill.tasks.losses.lookups import CheckedLookups
from gradmill.tasks.losses.own import OwnLoss
from gradmill.tasks.losses.preference import PreferenceLoss
from gradmill.tasks.models.inspection import has_head
from gradmill.tasks.models.loading import LoadedModel


class Objective:
    """The engine's loss function. It does not copy its batch, which the model may change in place."""

    def __init__(
        self,
        config: TaskConfig,
        loaded: LoadedModel,
        collator: Collator,
        extra: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        self.config, self.user, self.collator, self.extra = config, loaded.user_function, collator, extra
        self.has_checked_labels = False  # whether the host knows the ranges of the batches' indices yet
        self._largest: dict[str, int] = {}  # the most numbers that a row of each key has had
        self.language: LanguageLoss | PreferenceLoss | None = None
        if config.kind in LANGUAGE_KINDS:
            self.language = LanguageLoss("output" in extra)
        elif config.kind == "preference":
            self.language = PreferenceLoss(config.beta, loaded, warn)
        self._own = OwnLoss(loaded.module) if config.kind == "model" else None
        if self._own is not None:
            self.user = UserFunction("the model's own loss", self._own, per_sample=True)
        self._is_segmenter = has_head(loaded.module, "SemanticSegmentation")
        self.classification = built_in.Classification(config.margin)
        if self._is_segmenter or has_head(loaded.module, "TokenClassification"):
            self.classification.has_classes_last = not self._is_segmenter
        self.read: set[str] = set()  # the columns that the user's own loss has read
        self._built_in: dict[str, Callable[[Tensor, Tensor], Losses]] = {
            "classification": self.classification,
            "multilabel": built_in.multilabel,
            "regression": built_in.regression,
        }

    def __call__(self, model: nn.Module, batch: Mapping[str, Any]) -> Losses:
        device = next(model.parameters()).device
        batch = on_device(batch, device)
        if device.type == "cpu":
            return self.unchecked(model, batch)
        # A row that is longer than any before may reach past a table of positions that the model does not declare.
        sizes = {key: value.shape[1:].numel() for key, value in batch.items() if isinstance(value, Tensor)}
        larger = {key: size for key, size in sizes.items() if size > self._largest.get(key, 0)}
        with CheckedLookups() if larger or not self.has_checked_labels else nullcontext():
            result = self.unchecked(model, batch)
        self._largest |= larger
        return result

    def unchecked(self, model: nn.Module, batch: dict[str, Any]) -> Losses:
        """For a batch that is on the device already, and whose lookups are safe or are checked by the caller."""
        if "input_gradient" not in self.extra:
            return self._losses(model, batch)
        with InputTap(model, batch, self.collator.input_keys(batch)) as tap:
            result = self._losses(model, batch)
            if result.input is None:
                result.input, result.input_mask = tap.found()
        return result

    def _losses(self, model: nn.Module, batch: dict[str, Any]) -> Losses:
        if self.language is not None:
            return self.language(model, batch)
        rows = len(next(iter(batch.values())))
        if self._own is not None:
            self._own.name_columns(self.collator.input, self.collator.target)
        if self.user is not None and self.config.takes_whole_batch:
            return self._of_batch(self.user, model, batch, rows)
        output = (call_on_tensors if self.collator.tokens is None else call_on_tokens)(model, batch)
        if self.user is not None:
            result = self.user.of_outputs(output, batch.get(TARGET), rows)
            with nullcontext() if "output" in self.extra else suppress(ValueError):
                result.output = _with_rows(logits_of(output), rows)
            return result
        logits = _with_rows(logits_of(output), rows)
        target = batch[TARGET].to(logits.device)
        if self._is_segmenter:  # its logits are coarser than the image, and its own loss enlarges them in this way
            logits = F.interpolate(logits, target.shape[-2:], mode="bilinear", align_corners=False)
        result = self._built_in[self.config.kind](logits, target)
        result.output = logits
        return result

    def _of_batch(self, user: UserFunction, model: nn.Module, batch: dict[str, Any], rows: int) -> Losses:
        outputs: list[Any] = []
        wanted = "output" in self.extra
        with model.register_forward_hook(lambda _, __, output: outputs.append(output)) if wanted else nullcontext():
            result = user.of_batch(model, Watched(batch, self.read), rows)
        if wanted and result.output is None:
            if len(outputs) != (rows if user.per_sample else 1):
                raise Refusal("output.extra=[output] needs a task.loss that calls the model once, or returns Losses.")
            result.output = torch.cat([_with_rows(logits_of(output), rows // len(outputs)) for output in outputs])
        return result


def _with_rows(output: Tensor, rows: int) -> Tensor:
    """Puts back the axis of samples, which `squeeze()` takes from a batch of one and `view(-1, C)` merges away."""
    if output.shape[:1] == (rows,):
        return output
    if rows == 1:
        return output[None]
    if output.ndim == 2 and len(output) % rows == 0:
        return output.view(rows, -1, output.shape[1])
    raise ValueError(f"for {rows} samples the model returns shape {list(output.shape)}, which has no row for each")
