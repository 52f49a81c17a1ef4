"""Each sample's own loss under a Hugging Face Trainer: what its `compute_loss` gives for that sample alone.

It is worked out from the batch's loss, so that it has the training pass's graph and dropout. On each new kind of loss,
a trial checks that against the samples run alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from gradmill.engine.checks.comparison import tolerance
from gradmill.errors import GradmillError, Refusal, is_resource_error
from gradmill.training.batch_loss import CURE, Batch, Total, Watcher, slopes, totals_of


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


class Trial:
    def __init__(self, trainer: Any, compute_loss: Callable[..., Tensor]) -> None:
        self._trainer, self._compute_loss = trainer, compute_loss
        self._multipliers: dict[object, int] = {}  # by the kind of loss

    def multiplier(self, batch: Batch, totals: Sequence[Total], split: Split, epsilon: Callable[[], float]) -> int:
        """What the Trainer multiplied the loss by to undo DDP's mean. Refuses a loss that the split does not explain.

        `epsilon` gives the rounding step of the coarsest dtype in the model.
        """
        kind = _kind(batch, totals, split)
        if kind not in self._multipliers:
            with self._leaving_no_trace():
                self._multipliers[kind] = self._run(batch, totals, split, tolerance(epsilon()))
        return self._multipliers[kind]

    def _run(self, batch: Batch, totals: Sequence[Total], split: Split, rounding: float) -> int:
        _, together, _ = self._evaluate(batch)
        _require(len(together) == len(split.sums), "has other parts in training than in eval mode")
        sums = torch.stack([total.sums.detach() for total in together])
        floor = sums.abs().mean(1) + 1e-3 * split.counts.mean(1)
        # GPT-2's Trainer also counts the first label, which nothing predicts. A sample's own mean does not.
        items = next((total for total in totals if not total.is_mean), totals[0]).counts.long()
        multiplier = None
        for row in split.has_target.nonzero().flatten().tolist():
            loss, alone, total_slopes = self._evaluate(batch.row(row, items[row]))
            _require(len(alone) == len(together), "has other parts for one sample than for a batch")
            own_sums = torch.stack([total.sums[0].detach() for total in alone])
            _require(
                _close(sums[:, row], own_sums, rounding, floor),
                "of a sample depends on the others in its batch, or on random draws in eval mode",
            )
            divisors = torch.stack([total.counts[0] if total.is_mean else own_sums.new_ones(()) for total in alone])
            own_weights = torch.stack(total_slopes) / divisors
            found = split.term_weights[:, row]
            if multiplier is None:
                processes = self._trainer.args.world_size
                multiplier = processes if _close(found / processes, own_weights, 0.1) else 1
            exact = tolerance(torch.finfo(loss.dtype).eps) / 4
            _require(
                _close(found / multiplier, own_weights, exact) and _close(own_weights @ own_sums, loss, exact, 1e-3),
                "is not a mean over the batch's samples or labels",
            )
        return multiplier or 1

    def _evaluate(self, batch: Batch) -> tuple[Tensor, list[Total], list[Tensor]]:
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
        """Eval mode, and the random generators as they were, so that training goes on as it would have."""
        arguments = self._trainer.args
        device, averaged = arguments.device, arguments.average_tokens_across_devices
        training = [module for module in self._trainer.model.modules() if module.training]
        devices = [] if device.type == "cpu" else [device]
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
            try:
                arguments.average_tokens_across_devices = False  # it would ask the other processes, and scale the loss
                for module in training:  # some layers change their weights in `train()`
                    module.training = False
                yield
            finally:
                arguments.average_tokens_across_devices = averaged
                for module in training:
                    module.training = True


def _kind(batch: Batch, totals: Sequence[Total], split: Split) -> object:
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
    """A number that is not finite passes: its row gets a status."""
    return not ((found - expected).abs() > rounding * (expected.abs() + floor)).any()


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise Refusal(f"The Trainer's loss {fault}, so each sample's own loss cannot be told from it. {CURE}")
