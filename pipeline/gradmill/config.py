"""The whole config of each kind of job. It needs neither Hydra nor Ray."""

from dataclasses import dataclass, field

from gradmill.errors import Refusal
from gradmill.extraction.config import ExtractionConfig
from gradmill.extraction.expectations import ExpectConfig
from gradmill.stages.config import ClusterConfig
from gradmill.valuation.config import ScoreConfig, ValuationConfig


@dataclass
class _OnCluster:
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def validate(self) -> None:
        super().validate()  # type: ignore[misc]
        self.cluster.validate()


@dataclass
class ExtractJob(_OnCluster, ExtractionConfig):
    expect: ExpectConfig = field(default_factory=ExpectConfig)

    def validate(self) -> None:
        super().validate()
        for key, is_set in (("output.history", self.output.history), ("model.fit_head", self.model.fit_head)):
            if is_set:
                raise Refusal(f"{key} belongs to `gradmill value`. Run that, or take the key out.")
        self.expect.validate(has_history=False)


@dataclass
class ScoreJob(_OnCluster, ScoreConfig):
    pass


@dataclass
class ValueJob(_OnCluster, ValuationConfig):
    pass


@dataclass
class EitherJob(ValueJob):
    """For the commands that take the config of `extract` as well as that of `value`."""

    @property
    def is_valuation(self) -> bool:
        asked = self.query or self.output.history or self.model.fit_head or self.select.is_set
        return bool(asked) or self.score != ValuationConfig().score

    def validate(self) -> None:
        (ValuationConfig if self.is_valuation else ExtractionConfig).validate(self)
        self.cluster.validate()
