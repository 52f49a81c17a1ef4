"""What was settled from the data before any work began, so that all workers read it alike."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self


@dataclass(frozen=True)
class Facts:
    """A run's manifest stores these as JSON. A field that is added later needs a default, for the stored runs."""

    digest: str  # of the settings and the files that these facts were settled from
    layout: str  # single | tables | images, which decides the default ids
    rows: int
    columns: list[str]  # those that are read
    input: Any  # `data.input` and `data.target`, with defaults and patterns resolved
    target: Any
    images: list[str]  # the columns that hold images, or paths to them
    spelled_numbers: list[str]  # text columns that a transform is given as numbers
    schema: str  # of the id and the kept columns, encoded
    classes: list[str] | None  # None where the labels are indices
    class_rule: str  # how the classes got their order
    extreme_labels: list[Any]  # the lowest and the highest index, each with its place
    rarest_label: Any  # its name and its place
    decimal: str | None = None  # point | comma, if CSV files showed one
    fields: dict[str, list[str]] = field(default_factory=dict)  # columns such as `geo.lat` -> the column and the keys
    exact_kept: bool = False  # kept text is numbers only where that loses nothing; not so in runs of release 0.1

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})
