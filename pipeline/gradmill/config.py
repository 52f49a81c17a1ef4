"""The whole config of each kind of job. It needs neither Hydra nor Ray."""

from dataclasses import dataclass, field

from gradmill.extraction.config import ExtractionConfig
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
    pass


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
        return bool(self.query) or self.score != ValuationConfig().score

    def validate(self) -> None:
        (ValuationConfig if self.is_valuation else ExtractionConfig).validate(self)
        self.cluster.validate()
