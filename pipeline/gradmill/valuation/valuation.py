"""`value`: extracts the training set and the query set, then scores one against the other."""

from collections.abc import Callable
from dataclasses import replace

from gradmill.data.config import DataConfig
from gradmill.data.query import query_config
from gradmill.errors import DifferentJob, Refusal
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.extraction import Extraction
from gradmill.stages.executor import Executor
from gradmill.store.folder import Folder
from gradmill.store.manifest import MANIFEST
from gradmill.tasks.config import data_needs
from gradmill.uris import join
from gradmill.valuation.config import ScoreConfig, ScoreOutput, ValuationConfig
from gradmill.valuation.scores import Scores
from gradmill.valuation.scoring import Scoring


class Valuation:
    """Both extractions are planned first, so that a mistake in the query set is refused now and not hours later."""

    def __init__(self, config: ValuationConfig, executor: Executor) -> None:
        self.config, self.executor = config, executor
        if not config.output.path:
            raise Refusal("output.path is not set. Give a folder or a URI.")
        self._root = config.output.path
        if (folder := Folder(self._root)).exists(MANIFEST):
            raise Refusal(f"{folder} is a run itself, and `value` writes three beneath it. Give another output.path.")
        # The report's share of each layer cannot be read off a sketch.
        extra = ["param_norms"] if config.gradient.spec.sketch else []
        self.train = Extraction(self._extraction("train", config.data, extra), executor).planned()
        self.query = self._planned_query()
        self.extractions = [self.train, self.query] if self.query else [self.train]

    def produce(self, show: Callable[[Extraction], object] = lambda extraction: None) -> Scores:
        for extraction in self.extractions:
            extraction.plan.check_room()
        for extraction in self.extractions:
            show(extraction.produce())
        scoring = ScoreConfig(
            **vars(self.config.score),
            train=self.train.config.output.path,
            query=self.query.config.output.path if self.query else None,
            output=ScoreOutput(join(self._root, "scores"), self.config.output.overwrite),
        )
        data = self.config.data, self.query.config.data if self.query else None
        return Scoring(scoring, self.executor, data).produce().scores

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
        output = replace(config.output, path=join(self._root, name), extra=columns)
        return ExtractionConfig(config.model, data, config.task, config.gradient, output)
