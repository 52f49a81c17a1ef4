"""Finds each sample's own loss inside a loss that is one number for the whole batch.

Such a loss is a weighted sum of *totals*, each a mean or a sum of *terms*: one for each sample, token or pixel. A
sample's own loss is the same weighted sum, with each total replaced by the mean of the sample's own terms.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradmill.errors import Refusal
from gradmill.spec import IGNORED

CURE = "To record this model, compute one loss for each sample in a loop of your own, with gradmill.Recorder."
_CLASS_CRITERIA = {F.cross_entropy, F.nll_loss}
_CRITERIA = {
    *_CLASS_CRITERIA,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.huber_loss,
    F.l1_loss,
    F.mse_loss,
    F.smooth_l1_loss,
}
_PLAIN = {torch.mean: "mean", Tensor.mean: "mean", torch.sum: "sum", Tensor.sum: "sum"}
_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Clone", "ToCopy", "Mean", "Sum", "View", "Squeeze", "Unsqueeze"}


@dataclass
class MicroBatch:
    inputs: dict[str, Any]
    count: int
    items: Tensor | int | None  # the Trainer's `num_items_in_batch`: the labels of the whole optimizer step
    shifts_labels: bool  # the Trainer knows that the loss predicts each label from the tokens before it

    @property
    def labels(self) -> Tensor | None:
        """[B, labels of one sample]"""
        labels = self.inputs.get("shift_labels", self.inputs.get("labels"))
        if isinstance(labels, Tensor) and labels.shape[:1] == (self.count,):
            return labels.reshape(self.count, -1)
        return None

    def label_counts(self, terms_per_sample: int) -> Tensor:
        """How many of each sample's terms count in a plain sum, which does not say so itself."""
        if (labels := self.labels) is None:
            return torch.ones(self.count)
        if "shift_labels" not in self.inputs and (self.shifts_labels or terms_per_sample == labels.shape[1] - 1):
            labels = labels[:, 1:]
        return (labels != IGNORED).sum(1)

    def row(self, row: int, items: Tensor) -> "MicroBatch":
        def of(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: of(item) for name, item in value.items()}
            has_rows = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim)
            return value[row : row + 1] if has_rows and len(value) == self.count else value

        return MicroBatch(of(self.inputs), 1, None if self.items is None else items, self.shifts_labels)


@dataclass
class Call:
    """A call that reduced terms to a total."""

    function: Callable
    args: Sequence[Any]
    kwargs: dict[str, Any]
    dtype: torch.dtype  # of its result


@dataclass
class Total:
    edge: GradientEdge
    is_mean: bool  # else it is a sum
    sums: Tensor  # [B], of each sample's terms
    counts: Tensor  # [B]: what a mean of that sample alone would divide by
    terms_per_sample: int


class Watcher(TorchFunctionMode):
    """Notes the calls that make totals while a loss is computed, and changes none of them."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, Call] = {}  # by the result's autograd node

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs) if kwargs else function(*args)
        # A plain mean of one number is no total, only a step on the way from a total to the loss.
        takes_terms = function in _CRITERIA or (function in _PLAIN and args and args[0].ndim)
        if takes_terms and result.ndim == 0 and result.grad_fn is not None:
            self.calls[result.grad_fn] = Call(function, args, dict(kwargs or {}), result.dtype)
        return result


def totals_of(loss: Tensor, calls: dict[Any, Call], batch: MicroBatch) -> list[Total]:
    """The totals that the loss is a weighted sum of."""
    if not isinstance(loss, Tensor) or loss.numel() != 1 or loss.grad_fn is None:
        raise Refusal(f"The Trainer's loss is not one number with a graph. {CURE}")
    found: dict[Any, Total] = {}
    edges = [get_gradient_edge(loss)[:2]]
    while edges:
        node, slot = edges.pop()
        if node not in calls:
            edges += _linear_inputs(node, slot)
        elif node not in found:
            found[node] = _total(node, calls[node], batch)
    return list(found.values())


def slopes(loss: Tensor, edges: Sequence[GradientEdge]) -> list[Tensor]:
    """The loss's derivatives by numbers that it was computed from. Only the nodes between them run."""
    found = torch.autograd.grad(loss, edges, retain_graph=True)
    return [slope.to(torch.promote_types(slope.dtype, torch.float32)).reshape(()) for slope in found]


def _linear_inputs(node: Any, slot: int) -> list[tuple[Any, int]]:
    name = type(node).__name__
    if name == "_DDPSinkBackward":  # it hands on each of the model's outputs as it is
        return [node.next_functions[slot]]
    operation = name.partition("Backward")[0]
    inputs = [edge for edge in node.next_functions if edge[0] is not None]
    by_a_constant = len(inputs) == 1 and (operation == "Mul" or (operation == "Div" and node.next_functions[0][0]))
    of_numbers = all(all(size == 1 for size in child._input_metadata[at].shape) for child, at in inputs)
    if not ((operation in _LINEAR or by_a_constant) and of_numbers):
        raise Refusal(
            f"The Trainer's loss is computed with {operation}, so it is not a mean or a sum of the samples' own losses "
            f"that gradmill can take apart. {CURE}"
        )
    return inputs


def _total(node: Any, call: Call, batch: MicroBatch) -> Total:
    count = batch.count
    terms = _terms(node, call)
    if count > 1 and (not terms.ndim or len(terms) % count):
        raise Refusal(
            f"The Trainer's loss sums terms of the shape {list(terms.shape)}, which do not belong to its {count} "
            f"samples in turn. A penalty on the weights, a router's balancing loss or picked tokens do that. {CURE}"
        )
    terms = terms.reshape(count, -1)
    sums = terms.sum(1, dtype=torch.promote_types(terms.dtype, torch.float32))
    is_mean = (_PLAIN.get(call.function) or call.kwargs["reduction"]) == "mean"
    if call.function in _CLASS_CRITERIA and not call.args[1].is_floating_point():
        target, class_weights = call.args[1], call.kwargs["weight"]
        counted = target != call.kwargs["ignore_index"]
        if is_mean and class_weights is not None:
            counted = counted * class_weights[target * counted]
        counts = counted.reshape(count, -1).sum(1)
    elif is_mean:
        counts = torch.full_like(sums, terms.shape[1])
    else:
        counts = batch.label_counts(terms.shape[1])
    return Total(GradientEdge(node, 0), is_mean, sums, counts.to(sums), terms.shape[1])


def _terms(node: Any, call: Call) -> Tensor:
    """Computed only now, because further work inside a checkpointed block would upset its second run."""
    if call.function in _PLAIN:
        return call.args[0]
    function, (output, target), kwargs = call.function, call.args, call.kwargs | {"reduction": "none"}
    if type(node).__name__ == "NllLossBackward0" and (log_probabilities := node._saved_self).ndim:
        # Except in a trial, the node still holds these. That saves a softmax over a language model's vocabulary.
        function, output = F.nll_loss, log_probabilities
        kwargs.pop("label_smoothing", None)

    def cast(value: Any) -> Any:
        """As autocast did for the call itself."""
        return value.to(call.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

    return function(cast(output), cast(target), **{key: cast(value) for key, value in kwargs.items()})
