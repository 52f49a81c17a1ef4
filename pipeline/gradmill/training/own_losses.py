"""Each sample's own loss under a Hugging Face Trainer: what its `compute_loss` gives for that sample alone.

It is worked out from the batch's loss, so that it has the training pass's graph and dropout. On each new kind of loss,
a trial checks that against the samples run alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradmill.engine.backends import true_float32
from gradmill.engine.checks.comparison import tolerance
from gradmill.errors import GradmillError, Refusal, is_resource_error
from gradmill.training.batch_loss import CURE, MicroBatch, Total, Watcher, slopes, totals_of

_NO_MEAN = "is not a mean over the batch's samples or labels"


@dataclass
class Split:
    """A batch's loss, taken apart. Each tensor has one row for each of its totals."""

    sums: Tensor  # [totals, B], of each sample's terms
    counts: Tensor  # [totals, B]
    weights: Tensor  # [totals, 1]: of each total's mean in the loss
    shares: Tensor  # [totals, B]: of each sample's mean in each total's mean

    @classmethod
    def of(cls, totals: Sequence[Total], total_slopes: Sequence[Tensor], items: Tensor | int | None) -> "Split":
        weights, shares = [], []
        for total, slope in zip(totals, total_slopes):
            # A sum is a mean over the whole step's labels once the loss has divided it by their number.
            whole = total.counts.sum() if total.is_mean or items is None else torch.as_tensor(items).to(total.counts)
            weights.append(slope if total.is_mean else slope * whole)
            shares.append(total.counts / whole)
        sums, counts = torch.stack([total.sums for total in totals]), torch.stack([total.counts for total in totals])
        return cls(sums, counts, torch.stack(weights).to(sums)[:, None], torch.stack(shares))

    @property
    def has_target(self) -> Tensor:
        return (self.counts != 0).any(0)

    @property
    def term_weights(self) -> Tensor:
        """[totals, B]: the weight of a sample's terms in its own loss."""
        return torch.where(self.counts != 0, self.weights / self.counts, 0)


class LossTrial:
    def __init__(self, trainer: Any, compute_loss: Callable[..., Tensor]) -> None:
        self._trainer, self._compute_loss = trainer, compute_loss
        self._multipliers: dict[object, int] = {}  # by the kind of loss

    def multiplier(self, batch: MicroBatch, totals: Sequence[Total], split: Split, epsilon: Callable[[], float]) -> int:
        """What the Trainer multiplied the loss by to undo DDP's mean. Refuses a loss that the split does not explain.

        `epsilon` gives the rounding step of the coarsest dtype in the model.
        """
        kind = _kind(batch, totals, split)
        if kind not in self._multipliers:
            rows = (split.has_target & split.sums.isfinite().all(0)).nonzero().flatten().tolist()
            if not rows:  # every row gets a status, and the trial waits for another batch
                return 1
            with self._leaving_no_trace():
                self._multipliers[kind] = self._run(batch, rows, totals, split, tolerance(epsilon()))
        return self._multipliers[kind]

    def _run(self, batch: MicroBatch, rows: list[int], totals: Sequence[Total], split: Split, rounding: float) -> int:
        _, together, _ = self._evaluate(batch)
        _require(len(together) == len(totals), "has other parts in training than in eval mode")
        sums = torch.stack([total.sums.detach() for total in together])
        floor = sums[:, rows].abs().mean(1) + 1e-3 * split.counts.mean(1)
        # GPT-2's Trainer also counts the first label, which nothing predicts. A sample's own mean does not.
        items = next((total for total in totals if not total.is_mean), totals[0]).counts.long()
        weights_alone = []
        for row in rows:
            loss, alone, total_slopes = self._evaluate(batch.row(row, items[row]))
            _require(len(alone) == len(totals), "has other parts for one sample than for a batch")
            own_sums = torch.stack([total.sums[0].detach() for total in alone])
            _require(
                _close(sums[:, row], own_sums, rounding, floor),
                "of a sample depends on the others in its batch, or on random draws in eval mode",
            )
            divisors = torch.stack([total.counts[0] if total.is_mean else own_sums.new_ones(()) for total in alone])
            weights = torch.where(split.counts[:, row] != 0, torch.stack(total_slopes) / divisors, 0)
            weights_alone.append(weights)
            loss_rounding = tolerance(torch.finfo(loss.dtype).eps) / 4
            # The loss is NaN alone where one of its means has no term of this sample.
            _require(bool(loss.isnan()) or _close((weights * own_sums).sum(), loss, loss_rounding, 1e-3), _NO_MEAN)
        found, expected = split.term_weights[:, rows], torch.stack(weights_alone, 1)
        multiplier = 1 if _close(found, expected, loss_rounding) else self._trainer.args.world_size
        _require(_close(found / multiplier, expected, loss_rounding), _NO_MEAN)
        return multiplier

    def _evaluate(self, batch: MicroBatch) -> tuple[Tensor, list[Total], list[Tensor]]:
        """Outside DDP's wrapper, and keeping no activations: only the last few nodes of the graph will run."""
        trainer = self._trainer
        try:
            with _keeping_only_numbers():
                with trainer.compute_loss_context_manager(), Watcher() as watcher:
                    loss = self._compute_loss(trainer.model, dict(batch.inputs), num_items_in_batch=batch.items)
                totals = totals_of(loss, watcher.calls, batch)
        except Exception as error:
            if isinstance(error, GradmillError) or is_resource_error(error):
                raise
            raise Refusal(
                "The Trainer's loss cannot be computed in eval mode for one row of the batch alone, so a sample's own "
                f"loss is unknown ({type(error).__name__}: {error}). {CURE}"
            ) from error
        return loss.detach().reshape(()), totals, slopes(loss, [total.edge for total in totals])

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Eval mode, with the random generators kept as they were, and no word to the other processes."""
        arguments, accelerator = self._trainer.args, self._trainer.accelerator
        device = arguments.device
        with ExitStack() as stack:
            if device.type == "cpu":
                stack.enter_context(torch.random.fork_rng([]))
            else:
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            if device.type == "cuda":
                stack.enter_context(true_float32())
            # The other processes may not be in a trial, and would never answer.
            stack.enter_context(patch.object(arguments, "average_tokens_across_devices", False))
            for collective in ("gather", "reduce"):
                stack.enter_context(patch.object(accelerator, collective, lambda tensor, *_, **__: tensor))
            for module in self._trainer.model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False  # some layers change their weights in `eval()`
            yield


def _kind(batch: MicroBatch, totals: Sequence[Total], split: Split) -> object:
    """What a trial's result holds for. A loss that picks tokens, or divides by another number than theirs, can pass on
    samples of equal lengths, so its kind must change when a batch would show it up."""
    width = 0 if batch.labels is None else batch.labels.shape[1]
    uncovered_labels = tuple(width - total.terms_per_sample for total in totals)
    counts = [batch.label_counts(width).tolist(), *split.counts.tolist()]
    equally_long = tuple(len(set(own)) == 1 for own in counts)
    weights = tuple(f"{weight:.4g}" for weight in split.weights.flatten().tolist())
    return batch.count > 1, uncovered_labels, equally_long, weights


def _keeping_only_numbers() -> saved_tensors_hooks:
    return saved_tensors_hooks(lambda saved: saved.detach() if saved.numel() == 1 else saved.new_zeros(()), lambda x: x)


def _close(found: Tensor, expected: Tensor, rounding: float, floor: Tensor | float = 0.0) -> bool:
    return bool(((found - expected).abs() <= rounding * (expected.abs() + floor)).all())


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Refusal(f"The Trainer's loss {fault}, so each sample's own loss cannot be told from it. {CURE}")
