"""The keys of `gradmill score`, and of `gradmill value`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gradmill.data.config import DataConfig, check_choice
from gradmill.errors import Refusal
from gradmill.extraction.config import KRONECKER_DAMPING, ExtractionConfig
from gradmill.extraction.expectations import ExpectConfig
from gradmill.settings import updated
from gradmill.tasks.config import LANGUAGE_KINDS
from gradmill.valuation.decisions.config import EvaluateConfig, SelectConfig, require_whole_samples

METHODS = ("influence", "dot", "cosine", "trak", "kronecker", "less")
MOMENTS = ("plain", "balanced")
# A multiple of the mean eigenvalue. Against real retraining, the best lay between 1 and 4 for every model tried.
DEFAULT_DAMPING = 2.0
OWN_COLUMNS = ("self_influence", "value", "best_group")


@dataclass(frozen=True)
class FitOptions:
    """How a Kronecker-factored curvature is fitted."""

    moment: str = "balanced"
    rows: int = 50_000  # of a larger training set, a sample of so many is used


@dataclass
class ScoreOptions:
    method: str = "influence"  # influence | dot | cosine | trak | kronecker | less
    damping: float | None = None  # a multiple of the moment's mean eigenvalue; chosen by default, and recorded
    moment: str | None = None  # plain | balanced, where a gradient enters the moment divided by its norm; by the method
    fit_rows: int = FitOptions.rows  # kronecker fits its curvature on a sample of at most so many rows
    max_width: int = 8192  # influence and trak hash wider gradients down to this width
    top_k: int = 10  # how many helpful, and how many harmful, samples to list for each query
    sum_by: list[Any] = field(default_factory=list)  # kept columns to sum the values by; a list within crosses them
    duplicates: bool = False  # also list the samples whose gradients point the same way as another's, or a query's
    duplicate_cosine: float = 0.98  # the least cosine at which two samples count as duplicates
    query_group: str | None = None  # a kept column of the query run: the value is then the best group's mean

    @property
    def preconditioned(self) -> bool:
        return self.method in ("influence", "trak")

    @property
    def chosen_damping(self) -> float:
        default = KRONECKER_DAMPING if self.method == "kronecker" else DEFAULT_DAMPING
        return default if self.damping is None else self.damping

    @property
    def is_cosine(self) -> bool:
        return self.method in ("cosine", "less")

    @property
    def fit_options(self) -> FitOptions:
        return FitOptions(self.moment or FitOptions.moment, self.fit_rows)

    @property
    def crossings(self) -> list[tuple[str, ...]]:
        """Each entry of `sum_by` as the columns that it crosses."""
        entries = (entry if isinstance(entry, list | tuple) else [entry] for entry in self.sum_by)
        return list(dict.fromkeys(tuple(map(str, entry)) for entry in entries))

    @property
    def summed_columns(self) -> list[str]:
        return [name for crossing in self.crossings for name in crossing]

    def validate(self) -> None:
        if () in self.crossings:
            raise Refusal("sum_by holds an empty list. Name the columns to cross, as in [[vendor,week]].")
        if not 0 < self.duplicate_cosine < 1:
            raise Refusal(f"duplicate_cosine is {self.duplicate_cosine}. Give a number between 0 and 1, such as 0.98.")
        check_choice("method", self.method, METHODS)
        check_choice("moment", self.moment, MOMENTS)
        if not 0 < self.chosen_damping < math.inf:
            raise Refusal(
                f"damping is {self.damping}. Give a positive multiple of the mean eigenvalue, or leave it out."
            )
        # Only for kronecker do the neighbours cost more than the values.
        for key, least in (("top_k", 0 if self.method == "kronecker" else 1), ("max_width", 1), ("fit_rows", 1)):
            if getattr(self, key) < least:
                raise Refusal(f"{key} is {getattr(self, key)}. Give {least} or more.")

    def check_columns(self, train_kept: list[str], query_kept: list[str] | None) -> None:
        """Refuses what the runs' kept columns cannot serve. `query_kept` is None where there is no query."""
        if clashes := [name for name in train_kept if name.lower() in OWN_COLUMNS]:
            raise Refusal(
                f"The training run keeps {', '.join(clashes)}, which the table of values has a column for already. "
                "Rename it in the input, or leave it out of data.keep and join on sample_id."
            )
        for name in self.summed_columns:
            _check_kept("sum_by", name, "training", train_kept)
        if self.query_group is not None:
            if query_kept is None:
                raise Refusal("query_group is set, but there is no query. Give one, or leave query_group out.")
            _check_kept("query_group", self.query_group, "query", query_kept)


@dataclass
class Checkpoint:
    train: str | None = None  # a finished run of the training set at this checkpoint
    query: str | None = None  # and one of the query set
    weight: float = 1.0  # its scores are multiplied by this: the learning rate for TracIn, 1/n for an ensemble


@dataclass
class ScoreOutput:
    path: str | None = None  # a folder or URI; by default runs/<config name>
    overwrite: bool = False  # replace scores that came from other runs or settings
    shard_rows: int | None = None  # training rows in a piece of work, and in a part of values/; by default chosen


@dataclass
class ScoreConfig(ScoreOptions):
    train: str | None = None  # a finished run
    query: str | None = None  # optional: a run with the same model, parameters and sketch
    checkpoints: list[Checkpoint] = field(default_factory=list)  # instead of those two: one entry for each checkpoint
    output: ScoreOutput = field(default_factory=ScoreOutput)

    @property
    def pairs(self) -> list[Checkpoint]:
        return self.checkpoints or [Checkpoint(self.train, self.query)]

    def validate(self) -> None:
        super().validate()
        if self.checkpoints and (self.train or self.query):
            raise Refusal("Set either train and query, or checkpoints, and not both.")
        if not all(pair.train for pair in self.pairs):
            where = "An entry of checkpoints has no train" if self.checkpoints else "train is not set"
            raise Refusal(f"{where}. Give the folder of a finished run, as in train=runs/train.")
        if len({bool(pair.query) for pair in self.pairs}) > 1:
            raise Refusal("Some entries of checkpoints have a query and some have none. Give one in all, or in none.")
        weights = [pair.weight for pair in self.pairs]
        if not (any(weights) and all(0 <= weight < math.inf for weight in weights)):
            raise Refusal(f"The checkpoints' weights are {weights}. None may be negative, and one must be positive.")
        if self.output.shard_rows is not None and self.output.shard_rows < 1:
            raise Refusal(f"output.shard_rows is {self.output.shard_rows}. Give 1 or more, or null to have it chosen.")
        if not self.output.path:
            raise Refusal("output.path is not set. Give a folder for the scores.")


@dataclass
class ValuationConfig(ExtractionConfig):
    query: dict[str, Any] = field(default_factory=dict)  # keys of `data` that differ for the query set; optional
    score: ScoreOptions = field(default_factory=ScoreOptions)
    expect: ExpectConfig = field(default_factory=ExpectConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)

    def validate(self) -> None:
        self.validate_sections()
        self.score.validate()
        self._validate_method()
        if self.score.method == "trak" and not self.task.margin:
            raise Refusal("score.method=trak needs margin gradients. Set task.margin=true.")
        if self.model.fit_head and self.task.kind != "classification":
            raise Refusal(f"model.fit_head is for task.kind=classification, not {self.task.kind}.")
        self.expect.validate(has_history=bool(self.output.history))
        if self.expect.max_loss_ratio is not None and self.task.margin:
            raise Refusal("expect.max_loss_ratio needs a positive loss, and a margin is not. Leave one of them out.")
        self.evaluate.validate()
        if self.select.is_set:
            self.select.validate()
            require_whole_samples(self.data)
            self.select.check_columns(self._value_columns())
        query = self.query_data()
        self.score.check_columns(self.data.kept_columns, query.kept_columns if query else None)

    def _validate_method(self) -> None:
        gradient, method = self.gradient, self.score.method
        if not gradient.spec.form.has_gradient and method != "kronecker":
            raise Refusal(
                f"gradient.form={gradient.form} stores no gradients to score. Set it to sketch or full, "
                "or set score.method=kronecker, which needs none."
            )
        if method == "less" and gradient.precondition == "kronecker":
            raise Refusal("score.method=less preconditions by Adam's state. Leave out gradient.precondition.")
        if gradient.curvature is not None and "kronecker" not in (method, gradient.precondition):
            raise Refusal("gradient.curvature is for score.method=kronecker or gradient.precondition=kronecker.")
        if gradient.optimizer_state is not None and method != "less" and gradient.precondition != "adam":
            raise Refusal("gradient.optimizer_state is for score.method=less or gradient.precondition=adam.")
        if self.score.duplicates and not gradient.spec.form.has_gradient:
            raise Refusal("score.duplicates compares stored rows, and gradient.form=norm stores none. Use a sketch.")
        if self.output.history and gradient.fits_curvature:
            raise Refusal("output.history cannot keep rows whitened by several fits. Use score.method=kronecker.")
        for_one_model = {
            "gradient.curvature": gradient.curvature,
            "gradient.optimizer_state": gradient.optimizer_state,
            "model.fit_head": self.model.fit_head,
        }
        for key, is_set in for_one_model.items():
            if is_set and self.model.checkpoints is not None:
                raise Refusal(f"{key} is for one set of weights, and model.checkpoints has several. Leave one out.")

    def _value_columns(self) -> list[str]:
        """Those that `values/` will have."""
        columns = ["loss", "self_influence", *self.data.kept_columns]
        if self.query:
            columns += ["value", "best_group"] if self.score.query_group else ["value"]
        if self.task.kind == "classification":
            columns += ["label", "predicted"]
        return [*columns, "tokens"] if self.task.kind in LANGUAGE_KINDS else columns

    def query_data(self) -> DataConfig | None:
        if not self.query:
            return None
        data = updated(self.data, {"path": None, "build": None} | self.query, "query.")
        if data.path is None and data.build is None:
            raise Refusal("query names no data. Set query.path or query.build.")
        if isinstance(data.build, Mapping) and "_target_" not in data.build and isinstance(self.data.build, Mapping):
            data.build = {**self.data.build, **data.build}  # the same builder, with other arguments
        return data


def _check_kept(key: str, name: str, role: str, kept: list[str]) -> None:
    if name not in kept:
        raise Refusal(
            f"{key} names {name!r}, which the {role} run does not keep (it keeps {', '.join(kept) or 'no column'}). "
            f"Extract it with data.keep=[{name}]."
        )
