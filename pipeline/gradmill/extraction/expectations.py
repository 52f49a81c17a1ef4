"""The `expect` section of a config: what a finished job must be like to count as sound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from gradmill.errors import ExpectationFailed, Refusal
from gradmill.status import Status
from gradmill.store.health import describe_statuses


@dataclass
class ExpectConfig:
    max_unscored_share: float | None = None  # the largest share of rows with any status
    max_loss_ratio: float | None = None  # the largest mean loss, as a multiple of that of the version before

    def validate(self, has_history: bool) -> None:
        if self.max_unscored_share is not None and not 0 <= self.max_unscored_share <= 1:
            raise Refusal(f"expect.max_unscored_share is {self.max_unscored_share}. Give a share from 0 to 1.")
        if self.max_loss_ratio is not None and not 0 < self.max_loss_ratio < math.inf:
            raise Refusal(f"expect.max_loss_ratio is {self.max_loss_ratio}. Give a number above 0, such as 1.5.")
        if self.max_loss_ratio is not None and not has_history:
            raise Refusal("expect.max_loss_ratio compares versions, so it needs `gradmill value` with output.history.")

    def unscored(self, rows: str, statuses: Mapping[str, int]) -> list[str]:
        """The reason why these `rows` fail the expectation, if they do."""
        total = sum(statuses.values())
        share = (total - statuses.get(Status.OK, 0)) / max(total, 1)
        if self.max_unscored_share is None or share <= self.max_unscored_share:
            return []
        return [
            f"{share:.1%} of the {rows} could not be read or computed ({describe_statuses(statuses)}), "
            f"and expect.max_unscored_share is {self.max_unscored_share:g}."
        ]

    def loss(self, rows: str, now: float | None, before: float | None, version: int) -> list[str]:
        """A ratio means nothing against a loss of zero or below, so then any rise fails."""
        if self.max_loss_ratio is None or now is None or before is None:
            return []
        if now <= (self.max_loss_ratio * before if before > 0 else before):
            return []
        return [
            f"The mean loss of the {rows} is {now:.4g}, against {before:.4g} in version {version}, "
            f"and expect.max_loss_ratio is {self.max_loss_ratio:g}."
        ]


def require_met(path: object, reasons: list[str]) -> None:
    if reasons:
        raise ExpectationFailed("\n  ".join([f"{path} is finished, and an expectation failed:", *reasons]))
