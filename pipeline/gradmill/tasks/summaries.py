"""A few numbers about each sample that the forward pass has anyway: its predicted class, or its count of tokens."""

import torch
from torch import Tensor

from gradmill.engine.results import Losses
from gradmill.spec import CLASS_PREDICTION


def summary_of(name: str, losses: Losses, target: Tensor | None) -> Tensor:
    """One row for each sample, of the width that `spec.SUMMARIES` gives."""
    if name == CLASS_PREDICTION:
        assert losses.output is not None and target is not None
        return _class_prediction(losses.output.detach(), target, has_one_label=losses.tokens is None)
    assert losses.token_mask is not None
    return losses.token_mask.flatten(1).sum(1, keepdim=True).float()


def _class_prediction(logits: Tensor, target: Tensor, has_one_label: bool) -> Tensor:
    """The label, the likeliest class and its probability. A sample with a label at each position has none."""
    if not has_one_label:
        return logits.new_full((len(logits), 3), torch.nan)
    confidence, predicted = logits.flatten(1).softmax(1).max(1)
    labels = target.to(logits.device).reshape(len(logits), -1)
    label = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
    return torch.stack([label.to(logits.dtype), predicted.to(logits.dtype), confidence], dim=1)
