"""Checks rows against plain autograd on one sample alone, and confirms a mismatch before it stops a run."""

import random
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradmill.engine.checks import witnesses
from gradmill.engine.checks.comparison import Difference, Row, difference, reduced, row_difference, tolerance
from gradmill.engine.checks.rounding import HALF, Alone, in_wider_floats, neighbours_matter, rounding_noise
from gradmill.engine.forward import Forward
from gradmill.engine.reduce.reducer import Reducer
from gradmill.engine.samples import Samples

_FURTHER = 4  # random samples that are consulted after a mismatch
_SWAPPED = 8  # samples in the batch whose neighbours are swapped
_NOISE_MARGIN = 4  # an error within this multiple of simulated rounding is rounding


class ClaimedRows(NamedTuple):
    """What the engine computed for a batch."""

    samples: Samples
    rows: Sequence[int]  # those with the status `ok`
    loss: Tensor
    norms: Tensor
    gradient: Tensor | None


class Auditor:
    def __init__(self, forward: Forward, reducer: Reducer) -> None:
        self.forward = forward
        self.reducer = reducer
        # How the engine ran the last chunk, so that a second look runs it alike.
        self.epsilon = 0.0
        self.most_rows = 1
        self._usual_rounding = 0.0  # what most samples were shown to differ by through rounding alone
        self._random = random.Random(0)

    def failure(self, claim: ClaimedRows, thorough: bool = False) -> str | None:
        """What is wrong with the rows, judged by a few of them. The model is prepared."""
        if not claim.rows:
            return None
        if claim.gradient is not None:
            self.epsilon = max(self.epsilon, torch.finfo(claim.gradient.dtype).eps)
        allowed = max(tolerance(self.epsilon), 2 * self._usual_rounding)
        sizes = claim.norms.norm(dim=1).tolist()
        drawn = witnesses.at_random(claim.rows, sizes, 1 + _FURTHER, self._random)
        shortest, longest = witnesses.extremes(claim.samples, claim.rows)
        # Where capacity is limited, the last rows suffer.
        suspects = [max(claim.rows), *shortest[:6], *longest[:2]] if thorough else [*shortest[:2], *longest[:1]]
        # A suspect may be saturated, with a gradient that is mostly rounding, so it is judged beside the others.
        floors = dict.fromkeys(suspects, 0.1 * max(sizes[row] for row in claim.rows)) | dict.fromkeys(drawn, 0.0)

        def measure(row: int) -> Difference:
            found = Row.of(claim.norms, claim.gradient, row)
            return difference(self.reducer, Alone(self.forward, claim.samples, row), found, floors[row])

        found = {row: measure(row) for row in dict.fromkeys([*suspects, drawn[0]])}
        if all(error <= allowed for error, _ in found.values()) and not (thorough and self._may_mix(claim, longest)):
            return None
        # A ReLU near zero can flip between batch sizes, and half precision is coarse.
        found |= {row: measure(row) for row in drawn if row not in found}
        worst = max(found, key=found.__getitem__)
        doubted = {row: floors[row] for row in found if row == worst or found[row].error > allowed}
        typical = median_high(found[row].error for row in drawn)
        coarse = 0.5 if self.epsilon > HALF else 0.02
        together = [worst] if self.forward.one_at_a_time else self._like_a_chunk(claim, [*doubted, *longest])
        if self.forward.one_at_a_time:
            doubted = {worst: floors[worst]}
        wider = in_wider_floats(self.forward, self.reducer, claim.samples, together, doubted, drawn, self.epsilon)
        if wider:
            is_rounding = wider.agrees and typical < max(coarse, 8 * wider.rounding)
        else:
            is_rounding = self._within_noise(claim, doubted, found, typical, coarse)
        if not is_rounding:
            return self._diagnosis(claim.samples, worst, found[worst])
        self._usual_rounding = max(self._usual_rounding, min(typical, coarse / 2))
        return None

    def _may_mix(self, claim: ClaimedRows, longest: Sequence[int]) -> bool:
        """Half precision's tolerance would hide a dependence of several percent."""
        rows = list(dict.fromkeys([*longest, *claim.rows[:_SWAPPED]]))[:_SWAPPED]
        return self.epsilon > HALF and len(rows) > 1 and neighbours_matter(self.forward, claim.samples, rows)

    def _like_a_chunk(self, claim: ClaimedRows, needed: Sequence[int]) -> list[int]:
        """As much of the batch as a chunk held, in its order."""
        return sorted({*needed, *claim.rows[: max(self.most_rows, 3)]})

    def _within_noise(
        self, claim: ClaimedRows, doubted: dict[int, float], found: dict[int, Difference], typical: float, coarse: float
    ) -> bool:
        """For a model that cannot run in a wider type."""
        for row, floor in doubted.items():
            noise = rounding_noise(self.forward, self.reducer, claim.samples, row, floor)
            if found[row].error <= _NOISE_MARGIN * noise.gradient:
                continue
            # At a kink one sample's gradient jumps, but its loss does not, and the other samples are not affected.
            same_loss = abs(float(claim.loss[row]) - noise.loss_alone) <= _NOISE_MARGIN * noise.loss
            others_agree = typical <= max(_NOISE_MARGIN * noise.gradient, tolerance(min(self.epsilon, HALF / 2)))
            if not (same_loss and others_agree and found[row].error < 1):
                return False
        return typical < max(coarse, _NOISE_MARGIN * noise.gradient)

    def _diagnosis(self, samples: Samples, row: int, found: Difference) -> str:
        opening = f"A sample's gradient of {found.where} differs by {found.error:.1e} from that of the sample run alone"
        first, second = (reduced(self.reducer, Alone(self.forward, samples, row)) for _ in range(2))
        if row_difference(self.reducer.layout, first, second).error > max(1e-3, self.epsilon):
            return (
                f"{opening}, and two such runs differ too: the forward pass draws random numbers from a generator of "
                "its own. Draw them from the default generator of torch, NumPy or Python, which is seeded for each "
                "sample, or put the noise in the data."
            )
        for name, module in self.forward.model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                return (
                    f"{opening}: {name} is a BatchNorm with no running statistics, so each sample depends on its "
                    "neighbours. Give it running statistics, or use GroupNorm."
                )
        return (
            f"{opening}, so it depends on its neighbours in the batch. Look for a loss over pairs of samples or one "
            "divided by the batch's size, padding that is not masked, statistics of the batch, or a rule or "
            "custom `backward` that mixes rows. For gradients within one given batch, use gradmill.grad."
        )
