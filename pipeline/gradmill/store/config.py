"""The `output` section of a config."""

import math
from dataclasses import dataclass, field

from gradmill.errors import Refusal, suggest
from gradmill.spec import EXTRAS, SUMMARIES

DTYPES = ("float32", "float64")
COMPRESSIONS = ("none", "snappy", "zstd")
OWN_COLUMNS = ("sample_id", "loss", "grad_norm", "gradient", "status", "error")


@dataclass
class OutputConfig:
    path: str | None = None  # a folder or URI; by default runs/<config name>
    shard_rows: int | None = None  # rows in a part; by default chosen from the row's size
    dtype: str = "float32"  # of the stored numbers: float32 | float64
    extra: list[str] = field(default_factory=list)  # more columns, from EXTRAS and SUMMARIES
    compression: str = "none"  # none | snappy | zstd; full gradients behind ReLU shrink to a third, at a cost in speed
    overwrite: bool = False  # start over, deleting what gradmill wrote in the folder and nothing else
    max_error_share: float = 0.05  # the run fails once more than this share of its samples raise an error
    history: int | None = None  # for `value`: a changed job becomes a new version, and this many are kept

    def allowed_errors(self, rows: int) -> int:
        return math.ceil(round(self.max_error_share * rows, 6))

    def validate(self) -> None:
        if self.shard_rows is not None and self.shard_rows < 1:
            raise Refusal(f"output.shard_rows is {self.shard_rows}. Give 1 or more, or null to have it chosen.")
        if self.dtype not in DTYPES:
            raise Refusal(
                f"output.dtype is {self.dtype!r}. Give float32 or float64: half precision flushes small gradients "
                "to zero, and Spark cannot read it. For a smaller table, set gradient.form=sketch."
            )
        if self.compression not in COMPRESSIONS:
            raise Refusal(f"output.compression is {self.compression!r}. {suggest(self.compression, COMPRESSIONS)}")
        if not 0 <= self.max_error_share <= 1:
            raise Refusal(f"output.max_error_share is {self.max_error_share}. Give a share from 0 to 1.")
        if self.history is not None and self.history < 1:
            raise Refusal(f"output.history is {self.history}. Give the number of versions to keep, 1 or more.")
        for name in self.extra:
            if name not in (*EXTRAS, *SUMMARIES):
                raise Refusal(f"output.extra has no column {name!r}. {suggest(name, [*EXTRAS, *SUMMARIES])}")
            if self.extra.count(name) > 1:
                raise Refusal(f"output.extra names {name!r} twice. Name it once.")
