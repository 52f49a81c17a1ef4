"""The `data` section of a config, and what a task asks of the data."""

import codecs
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradmill.errors import Refusal, suggest

FORMATS = ("parquet", "arrow", "csv", "tsv", "jsonl", "text", "npy", "npz", "images")
DOCUMENT = "document"  # the column that `data.truncate=split` adds to the output


@dataclass
class DataConfig:
    path: Any = None  # a file, folder, glob or URI, or a list of them; or:
    build: Any = None  # a _target_ that returns a dataset, a DataLoader or a DataFrame; in Python, also that object
    id: Any = None  # the column of unique ids
    input: Any = None  # a column; a list of columns, stacked; or a mapping from keyword arguments to either
    template: str | None = None  # a format string over columns that makes the input text, such as "{title}: {body}"
    shape: list[int] | None = None  # reshapes each input, for example [1, 28, 28]
    target: Any = None  # a column or a list of columns
    classes: list[Any] | None = None  # class names, in the order of the model's outputs
    categories: dict[Any, Any] = field(default_factory=dict)  # input column -> its values, in the order of indices
    transform: Any = None  # a function, or its dotted name, from one sample's dict to another
    collate: Any = None  # a function, or its dotted name, from a list of samples to a batch
    max_length: int | None = None  # in tokens; by default the model's limit
    truncate: str = "end"  # what a longer sample loses: end | start; none gives it a status, and split several rows
    add_eos: bool = False  # causal_lm: append the end-of-text token to each text or completion
    keep: list[str] = field(default_factory=list)  # columns copied to the output
    empty_as_nan: bool = False  # pass empty input cells on as NaN, instead of giving their rows a status
    on_change: str = "refuse"  # or update: recompute the parts whose input files changed or went
    # The rest is detected from each file, and settles what is ambiguous.
    format: str | None = None  # parquet | arrow | csv | tsv | jsonl | text | npy | npz | images
    encoding: str | None = None  # of text formats, for example cp1251
    delimiter: str | None = None  # one character, or "tab"
    decimal: str | None = None  # point | comma
    quoted: bool | None = None  # whether double quotes enclose cells, or are ordinary characters
    header: bool | None = None  # whether the first row names the columns
    skip_lines: int | None = None  # lines above the header, or above the first row
    columns: list[str] | None = None  # names for the columns of a file without a header, or for a dataset's tuples

    @property
    def remakes_samples(self) -> bool:
        """Whether the user's code gets every column, and makes the columns that `input` and `target` name."""
        return bool(self.transform) or (bool(self.collate) and self.build is None)

    @property
    def splits_documents(self) -> bool:
        return self.truncate == "split"

    @property
    def kept_columns(self) -> list[str]:
        """The columns that go from the data to the output."""
        return [DOCUMENT, *self.keep] if self.splits_documents else self.keep

    def validate(self) -> None:
        if (self.path is None) == (self.build is None):
            raise Refusal("Set either data.path (a file, folder, glob or URI) or data.build, and not both.")
        if isinstance(self.build, int | float):
            raise Refusal("data.build must name what builds the dataset, as in {_target_: my_data.load}.")
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        if self.build is None and not (paths and all(isinstance(path, str | int | os.PathLike) for path in paths)):
            raise Refusal(f"data.path is {self.path!r}: it takes a file, folder, glob or URI, or a list of them.")
        for key in ("input", "transform", "collate") if self.template is not None else ():
            if getattr(self, key) is not None:
                raise Refusal(f"data.template makes the input, so data.{key} cannot be set too.")
        check_choice("data.on_change", self.on_change, ("refuse", "update"))
        check_choice("data.truncate", self.truncate, ("end", "start", "none", "split"))
        check_choice("data.format", self.format, FORMATS)
        check_choice("data.decimal", self.decimal, ("point", "comma"))
        self._validate_columns()
        if self.splits_documents and DOCUMENT in [str(name).lower() for name in self.keep]:
            raise Refusal(f"data.truncate=split writes the column {DOCUMENT} itself. Leave it out of data.keep.")
        if self.shape is not None and (self.shape.count(-1) > 1 or any(n < 1 and n != -1 for n in self.shape)):
            raise Refusal(f"data.shape is {self.shape}: its sizes must be positive, with at most one -1.")
        if self.max_length is not None and self.max_length < 1:
            raise Refusal(f"data.max_length is {self.max_length}: it must be at least 1.")
        if self.skip_lines is not None and self.skip_lines < 0:
            raise Refusal(f"data.skip_lines is {self.skip_lines}: it cannot be negative.")
        if self.delimiter not in (None, "tab", "\\t") and len(str(self.delimiter).encode()) != 1:
            raise Refusal(f"data.delimiter is {self.delimiter!r}: it must be one ASCII character, or tab.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise Refusal(f"data.encoding is {self.encoding!r}, which is no encoding that Python knows.") from None

    def _validate_columns(self) -> None:
        inputs = self.input.values() if isinstance(self.input, Mapping) else [self.input]
        for key, spec in [*(("input", spec) for spec in inputs), ("target", self.target)]:
            names = spec if isinstance(spec, list | tuple) else [spec]
            if spec is not None and not (names and all(type(name) in (str, int) for name in names)):
                raise Refusal(f"data.{key} holds {spec!r}: it takes a column's name or position, or a list of them.")
        if self.id is not None and type(self.id) not in (str, int):
            raise Refusal(f"data.id is {self.id!r}: it takes one column. Combine several columns beforehand.")
        lists = {"classes": self.classes, "keep": self.keep or None, "columns": self.columns}
        lists |= {f"categories.{column}": values or [] for column, values in self.categories.items()}
        for key, values in lists.items():
            if values is None:
                continue
            if not isinstance(values, list | tuple) or not values:
                raise Refusal(f"data.{key} must be a list with at least one entry.")
            if len({str(value) for value in values}) < len(values):
                raise Refusal(f"data.{key} lists a value twice. Each must be there once.")


@dataclass(frozen=True)
class Needs:
    """What a task asks of the data. `gradmill.tasks.config.data_needs` makes one."""

    target: bool = False  # there must be a target
    classes: bool = False  # the target may hold class names
    indices: bool = False  # numbers in the target are class indices
    text: bool = False  # cells are text, even those that look like numbers
    all_columns: bool = False  # the user's own loss may read any column
    optional: tuple[str, ...] = ()  # columns that are read if the data has them
    model_classes: Callable[[], list[str] | None] = lambda: None  # the names that a pretrained model gives its outputs


def check_choice(key: str, value: str | None, choices: Iterable[str]) -> None:
    if value is not None and value not in choices:
        raise Refusal(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")


def columns_of(spec: Any) -> list[str]:
    """Every column that a value of `data.input` or `data.target` names, once."""
    if spec is None:
        return []
    if isinstance(spec, Mapping):
        spec = list(spec.values())
    if isinstance(spec, list | tuple):
        return list(dict.fromkeys(name for item in spec for name in columns_of(item)))
    return [str(spec)]
