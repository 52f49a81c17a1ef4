"""Fits a linear classifier that is too stiff to learn single wrong labels."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

_PENALTIES = np.logspace(0.5, -5, 12)  # multiples of the features' largest squared singular value; stiffest first
_MOST_LEVERAGE = 0.25  # on average, how much of a sample's prediction may come from its own label


@dataclass
class LinearHead:
    weight: np.ndarray
    bias: np.ndarray
    accuracy: float  # of each sample's prediction by a fit without it
    penalty: float


def fit_linear_head(features: np.ndarray, labels: np.ndarray, classes: int) -> LinearHead:
    """Ridge regression on one-hot labels, whose leave-one-out predictions have a closed form.

    It takes the stiffest penalty whose accuracy is within a standard error of the best, and then scales the outputs
    so that the probabilities fit those predictions.
    """
    count, center = len(labels), features.mean(0, dtype=np.float64)
    targets = (labels[:, None] == np.arange(classes)).astype(np.float64)
    prior = targets.mean(0)
    left, singular, right = np.linalg.svd(features - center, full_matrices=False)
    projected, squared_left = left.T @ (targets - prior), left**2
    penalties = _PENALTIES * (singular[0] ** 2 or 1.0)

    def held_out(penalty: float) -> tuple[np.ndarray, float]:
        shrinking = singular**2 / (singular**2 + penalty)
        leverage = squared_left @ shrinking + 1 / count
        residuals = targets - prior - left @ (shrinking[:, None] * projected)
        return targets - residuals / (1 - leverage)[:, None], leverage.mean()

    accuracies: list[float] = []
    for penalty in penalties:
        outputs, leverage = held_out(penalty)
        if accuracies and leverage > _MOST_LEVERAGE:
            break
        accuracies.append(float((outputs.argmax(1) == labels).mean()))
    best = max(accuracies)
    chosen = int(np.argmax(np.array(accuracies) >= best - np.sqrt(best * (1 - best) / count)))
    outputs = held_out(penalties[chosen])[0]

    def cross_entropy(log_scale: float) -> float:
        return -(log_softmax(np.exp(log_scale) * outputs, axis=1) * targets).sum()

    # The bound keeps the logits moderate where no label is wrong, so that no gradient rounds to zero.
    largest = np.log(12 / (np.ptp(outputs, axis=1).max() or 1.0))
    scale = np.exp(minimize_scalar(cross_entropy, bounds=(largest - 8, largest), method="bounded").x)
    weight = (projected.T * (singular / (singular**2 + penalties[chosen]))) @ right
    return LinearHead(scale * weight, scale * (prior - weight @ center), accuracies[chosen], float(penalties[chosen]))
