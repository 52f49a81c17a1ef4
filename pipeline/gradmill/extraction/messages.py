"""What passes between the driver and the workers. All of it is small."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from gradmill.data.shards import Shard
from gradmill.errors import RunFailed
from gradmill.extraction.config import ExtractionConfig
from gradmill.store.parts import Part
from gradmill.store.writer import PartFormat


@dataclass(frozen=True)
class WorkerSpec:
    config: ExtractionConfig
    facts: dict[str, Any]
    identity: str
    weights: str  # their fingerprint
    lock_token: str
    part_format: PartFormat
    row_bytes: int
    most_rows: int  # of any shard
    allowed_errors: int  # in the whole run


@dataclass(frozen=True, slots=True)
class Assignment:
    name: str  # of the part to write
    shard: Shard

    @property
    def rows(self) -> int:
        return self.shard.rows

    def __str__(self) -> str:
        return self.name


@dataclass
class ShardResult:
    part: Part
    seconds: dict[str, float] = field(default_factory=dict)
    out_of_memory_events: int = 0
    slow_parameters: dict[str, str] = field(default_factory=dict)


def too_many_errors(count: int, share: float, examples: Sequence[str]) -> RunFailed:
    lines = [f"{count:,} samples raised an error, which is more than output.max_error_share={share:g} allows."]
    advice = "Once the cause is gone, the same command tries them again. Or raise the share, to keep their status."
    return RunFailed("\n".join([*lines, *(f"  sample {example}" for example in examples), advice]))
