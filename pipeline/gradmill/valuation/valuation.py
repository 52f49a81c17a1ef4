"""`value` in one folder: extracts the training set and the query set, then scores one against the other."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from gradmill.data.config import DataConfig
from gradmill.data.query import query_config
from gradmill.errors import DifferentJob, Refusal
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.expectations import ExpectConfig, require_met
from gradmill.extraction.extraction import Extraction
from gradmill.spec import CLASS_PREDICTION, TOKEN_COUNT
from gradmill.stages.executor import Executor
from gradmill.status import Status
from gradmill.store.folder import Folder
from gradmill.store.manifest import MANIFEST, DamagedManifest, Manifest, now
from gradmill.store.reader import Run
from gradmill.tasks.config import LANGUAGE_KINDS, data_needs
from gradmill.uris import join
from gradmill.valuation.config import ScoreConfig, ScoreOutput, ValuationConfig
from gradmill.valuation.duplicates import describe_cost
from gradmill.valuation.folder import HEAD, SCORES
from gradmill.valuation.head_fit import HeadFit
from gradmill.valuation.history.changes import Edition
from gradmill.valuation.history.versions import RECORD, VERDICT, Version
from gradmill.valuation.runs import checkpoint_of
from gradmill.valuation.scores import Scores
from gradmill.valuation.scoring import Scoring

Show = Callable[[object], object]  # is given each result on the way, to print
_SUMMARY_OF_KIND = {"classification": CLASS_PREDICTION} | dict.fromkeys(LANGUAGE_KINDS, TOKEN_COUNT)


class Valuation:
    """Both extractions are planned first, so that a mistake in the query set is refused now and not hours later."""

    def __init__(self, config: ValuationConfig, executor: Executor) -> None:
        self.config, self.executor, self.root = config, executor, root_of(config)
        if (folder := Folder(self.root)).exists(RECORD):
            raise Refusal(f"{folder} holds a history of versions. Set output.history, or give another output.path.")
        self._head = HeadFit(config, join(self.root, HEAD), executor).planned() if config.model.fit_head else None
        self._plan()

    def produce(self, show: Show = lambda result: None) -> Scores:
        self.extract(show)
        scores = self.scoring().produce().scores
        self._judge()
        return scores

    def extract(self, show: Show) -> None:
        for extraction in self.extractions:
            extraction.plan.check_room()
        if self._head and not self._head.up_to_date:
            show(self._head.produce())
            self._plan()
        for extraction in self.extractions:
            show(extraction.produce())

    def scoring(self, edition: Edition | None = None) -> Scoring:
        """Both runs must be finished."""
        scoring = ScoreConfig(
            **vars(self.config.score),
            train=self.train.config.output.path,
            query=self.query.config.output.path if self.query else None,
            output=ScoreOutput(join(self.root, SCORES), self.config.output.overwrite),
        )
        data = self.config.data, self.query.config.data if self.query else None
        return Scoring(scoring, self.executor, data, edition)

    def is_up_to_date(self) -> bool:
        return all(extraction.up_to_date for extraction in self.extractions) and self.scoring().planned().up_to_date

    def measured(self, number: int) -> Version:
        """What a history records of the finished runs."""
        train, *query = (Run(str(extraction.config.output.path)) for extraction in self.extractions)
        return Version(
            version=number,
            date=now(),
            checkpoint=checkpoint_of(train),
            weights=train.manifest.fingerprints["weights"],
            rows=len(train),
            unscored=len(train) - train.manifest.statuses[Status.OK],
            statuses=train.manifest.statuses,
            query_statuses=query[0].manifest.statuses if query else {},
            train_loss=_mean_loss(train),
            query_loss=_mean_loss(query[0]) if query else None,
        )

    def describe_scoring(self) -> list[str]:
        """The lines that `plan` adds to those of the extractions."""
        lines = []
        if self._head and not self._head.up_to_date:
            lines.append("Head: fitting it takes one more forward pass over the training set.")
        if self.config.score.duplicates:
            manifest, queries = self.train.plan.manifest, self.query.plan.rows if self.query else 0
            lines.append(
                describe_cost(self.train.plan.rows, queries, manifest.width, np.dtype(manifest.dtype).itemsize)
            )
        return lines

    def _judge(self) -> None:
        expect, folder = self.config.expect, Folder(self.root)
        failures = [] if expect == ExpectConfig() else failures_of(expect, self.measured(1), None)
        if failures != json.loads(folder.read(VERDICT) or b"[]"):
            folder.write(VERDICT, json.dumps(failures).encode())
        require_met(folder, failures)

    def _plan(self) -> None:
        self.train = Extraction(self._extraction("train", self.config.data, self._extras()), self.executor).planned()
        self.query = self._planned_query()
        self.extractions = [self.train, self.query] if self.query else [self.train]

    def _extras(self) -> list[str]:
        """The columns that the report and `values/` draw on. A run that began without a summary goes on without."""
        config, stored = self.config, None
        with suppress(DamagedManifest):
            stored = None if config.output.overwrite else Manifest.load(Folder(join(self.root, "train")))
        extras = ["param_norms"] if config.gradient.spec.sketch else []  # a layer's share cannot be read off a sketch
        summary = _SUMMARY_OF_KIND.get(config.task.kind)
        is_kept = summary in [name.lower() for name in config.data.keep]
        if summary and not is_kept and (stored is None or summary in stored.extra):
            extras.append(summary)
        return extras

    def _planned_query(self) -> Extraction | None:
        if (data := self.config.query_data()) is None:
            return None
        data = query_config(data, self.train.plan.setup.facts, data_needs(self.config.model, self.config.task))
        config, layout = self._extraction("query", data, []), self.train.plan.manifest.layout
        try:
            return Extraction(config, self.executor, layout).planned()
        except DifferentJob:  # the training run has vouched for the model, so these are other queries
            config.output.overwrite = True
            return Extraction(config, self.executor, layout).planned()

    def _extraction(self, name: str, data: DataConfig, extra: list[str]) -> ExtractionConfig:
        config = self.config
        columns = list(dict.fromkeys([*config.output.extra, *extra]))
        output = replace(config.output, path=join(self.root, name), extra=columns)
        model = self._head.model_config() if self._head else config.model
        return ExtractionConfig(model, data, config.task, config.gradient, output)


def root_of(config: ValuationConfig) -> str:
    if not config.output.path:
        raise Refusal("output.path is not set. Give a folder or a URI.")
    if (folder := Folder(config.output.path)).exists(MANIFEST):
        raise Refusal(f"{folder} is a run itself, and `value` writes three beneath it. Give another output.path.")
    return config.output.path


def failures_of(expect: ExpectConfig, version: Version, before: Version | None) -> list[str]:
    failures = expect.unscored("training rows", version.statuses) + expect.unscored("queries", version.query_statuses)
    if before is not None:
        failures += expect.loss("training rows", version.train_loss, before.train_loss, before.version)
        failures += expect.loss("queries", version.query_loss, before.query_loss, before.version)
    return failures


def _mean_loss(run: Run) -> float:
    total = sum(pc.sum(batch[0]).as_py() or 0.0 for batch in run.batches(["loss"]))
    return total / run.manifest.statuses[Status.OK]
