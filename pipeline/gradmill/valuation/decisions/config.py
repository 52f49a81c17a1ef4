"""The sections `select` and `evaluate` of a config."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from gradmill.data.config import DataConfig, check_choice
from gradmill.errors import Refusal, suggest
from gradmill.targets import locate

SIGNS = {"value": 1, "self_influence": -1, "loss": -1}  # a score times its sign is higher for a better row
_RULES = ("keep", "drop", "threshold", "tokens")


@dataclass
class SelectConfig:
    to: str | None = None  # the file to write, or the folder for images
    by: str = "value"  # value | self_influence | loss
    keep: Any = None  # the best rows: a share such as 10%, or a count; or:
    drop: Any = None  # all but the worst, given likewise; or:
    threshold: float | None = None  # the rows whose score is this good or better; or:
    tokens: int | None = None  # the best rows, as long as their tokens fit this budget
    within: str | None = None  # a column of values/: the rule then holds for each of its groups
    unscored: str = "drop"  # what becomes of rows with no score: drop | keep

    @property
    def is_set(self) -> bool:
        return self != SelectConfig()

    def validate(self) -> None:
        check_choice("select.by", self.by, SIGNS)
        check_choice("select.unscored", self.unscored, ("drop", "keep"))
        if sum(getattr(self, rule) is not None for rule in _RULES) != 1:
            raise Refusal("select takes exactly one of keep, drop, threshold and tokens, as in keep=10% or drop=40.")
        if not self.to:
            raise Refusal("select has nowhere to write. Set `to` to a file such as best.jsonl, or a folder for images.")
        if self.threshold is not None and math.isnan(self.threshold):
            raise Refusal("select.threshold is not a number.")
        if self.tokens is not None and self.tokens < 1:
            raise Refusal(f"select.tokens is {self.tokens}. Give a budget of 1 or more.")
        if self.keep is not None or self.drop is not None:
            self.rows_kept(0)

    def check_columns(self, columns: Collection[str]) -> None:
        """`columns` are those of `values/`."""
        if self.by not in columns:
            raise Refusal(
                "Selecting by value needs a query set. Give one, or select by loss or self_influence, "
                "as in `--by loss` or select.by=loss."
            )
        if self.tokens is not None and "tokens" not in columns:
            raise Refusal("A budget of tokens needs the column `tokens`, which `value` writes for a language model.")
        if self.within is not None and self.within not in columns:
            raise Refusal(f"Cannot select within {self.within!r}: add it to data.keep. {suggest(self.within, columns)}")

    def rows_kept(self, rows: int) -> int:
        """Of that many scored rows, under `keep` or `drop`. A share is rounded to the nearest row, a half upwards."""
        key = "drop" if self.keep is None else "keep"
        text = str(getattr(self, key)).strip()
        if text.isdecimal():
            count = min(int(text), rows)
        elif re.fullmatch(r"(\d+\.?\d*|\.\d+)%|0?\.\d+", text) and _share(text) <= 1:
            count = math.floor(_share(text) * rows + Fraction(1, 2))
        else:
            raise Refusal(f"select.{key} is {text!r}. Give a share up to 100%, such as 10%, or a count, such as 40.")
        return count if key == "keep" else rows - count


def _share(text: str) -> Fraction:
    return Fraction(text[:-1]) / 100 if text.endswith("%") else Fraction(text)


@dataclass
class EvaluateConfig:
    train: Any = None  # a function, or its dotted name: train(ids, seed) returns a model trained on those samples
    by: str = "value"  # the score that selects: value | self_influence
    subsets: int = 20  # random halves to retrain on, for the linear datamodeling score; 0 leaves it out
    keep: list[float] = field(default_factory=lambda: [0.5, 0.75, 0.9])  # the shares at which selections are compared
    seeds: int = 2  # retrainings for each point of a curve

    def validate(self) -> None:
        check_choice("evaluate.by", self.by, ("value", "self_influence"))
        if self.subsets != 0 and self.subsets < 5:
            raise Refusal(f"evaluate.subsets is {self.subsets}. A correlation needs 5 or more; 0 leaves it out.")
        if self.seeds < 1:
            raise Refusal(f"evaluate.seeds is {self.seeds}. Give 1 or more.")
        if not all(0 < share < 1 for share in self.keep):
            raise Refusal(f"evaluate.keep is {self.keep}. Give shares between 0 and 1, such as [0.5,0.9].")

    def check_usable(self, has_query: bool) -> None:
        if self.train is None or not callable(locate(self.train)):
            raise Refusal("Set evaluate.train to your function train(ids, seed), as in evaluate.train=my_code.train.")
        if not has_query:
            raise Refusal("evaluate measures the loss of the queries, and there are none. Set query.path.")


def require_whole_samples(data: DataConfig) -> None:
    if data.splits_documents:
        raise Refusal(
            "select writes whole rows of the data, and under data.truncate=split the scores are those of their pieces. "
            "Set score.sum_by=[document], and choose the documents from the table `totals`."
        )
