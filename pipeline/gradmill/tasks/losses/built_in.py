"""One loss for each sample from a model's outputs. None is divided by the size of the batch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gradmill.engine.results import Losses
from gradmill.spec import IGNORED


def mean_of_tokens(tokens: Tensor, counted: Tensor) -> Losses:
    """Each sample's mean over its own counted tokens. The others must hold zero."""
    return Losses(tokens.sum(1) / counted.sum(1).clamp(min=1), tokens=tokens, token_mask=counted)


class AmbiguousAxes(ValueError):
    """The output has as many positions as classes."""


class Classification:
    """Cross-entropy with one label for each sample, one for each position, or a probability for each class."""

    def __init__(self, margin: bool) -> None:
        self.margin = margin
        self.classes: int | None = None
        self.has_classes_last: bool | None = None  # for a label at each position, once a shape has shown it

    def __call__(self, logits: Tensor, target: Tensor) -> Losses:
        if logits.ndim > 2 and target[0].numel() == 1:
            logits = logits.flatten(1) if logits[0].squeeze().ndim < 2 else logits
        if logits.ndim < 2 or logits[0].numel() == 1:
            raise ValueError(
                "the model gives one number for each sample, and cross-entropy needs one for each class. "
                "For a single logit use task.kind=multilabel, and for a quantity task.kind=regression"
            )
        if logits.ndim == 2 and target.shape == logits.shape and not self.margin:
            self.classes = logits.shape[1]
            return Losses(F.cross_entropy(logits, target.to(logits.dtype), reduction="none"))
        if logits.ndim == 2 and target[0].numel() == 1:
            return Losses(self._of_labels(logits, target.reshape(-1).long()))
        if not self._classes_are_last(logits, target):
            logits = logits.movedim(1, -1)
        labels = target.reshape(len(target), -1).long()
        tokens = self._of_labels(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))
        return mean_of_tokens(tokens.view_as(labels), labels != IGNORED)

    def _of_labels(self, logits: Tensor, labels: Tensor) -> Tensor:
        self.classes = logits.shape[1]
        if not self.margin:
            return F.cross_entropy(logits, labels, reduction="none")
        # log((1 - p) / p) from the logits, since p itself rounds to 1 for a confident model.
        own = F.one_hot(labels.clamp(min=0), self.classes).bool()
        margins = logits.masked_fill(own, -torch.inf).logsumexp(1) - logits.masked_fill(~own, 0).sum(1)
        return margins.masked_fill(labels == IGNORED, 0)

    def _classes_are_last(self, logits: Tensor, target: Tensor) -> bool:
        last, first = logits.shape[:-1] == target.shape, logits.shape[:1] + logits.shape[2:] == target.shape
        if last != first:
            self.has_classes_last = last
        elif not last or self.has_classes_last is None:
            raise (AmbiguousAxes if last else ValueError)(
                f"an output of shape {list(logits.shape[1:])} and a target of shape {list(target.shape[1:])} "
                f"{'leave open which axis holds the classes' if last else 'do not fit'}; "
                "task.kind=custom takes a criterion of your own"
            )
        return bool(self.has_classes_last)


def multilabel(logits: Tensor, target: Tensor) -> Losses:
    return _mean(F.binary_cross_entropy_with_logits(logits, _shaped(target, logits), reduction="none"))


def regression(output: Tensor, target: Tensor) -> Losses:
    return _mean((output - _shaped(target, output)).square())


def _mean(losses: Tensor) -> Losses:
    return Losses(losses.reshape(len(losses), -1).mean(1))


def _shaped(target: Tensor, output: Tensor) -> Tensor:
    """The target in the output's shape. It is never broadcast."""
    shapes = [[size for size in tensor.shape[1:] if size != 1] for tensor in (target, output)]
    if target.numel() != output.numel() or (shapes[0] != shapes[1] and min(map(len, shapes)) > 1):
        raise ValueError(
            f"the model's output for a sample has shape {list(output.shape[1:])}, "
            f"and its target {list(target.shape[1:])}"
        )
    return target.reshape(output.shape).to(output.dtype)
