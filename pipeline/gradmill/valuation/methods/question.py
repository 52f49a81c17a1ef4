"""Turns the input and the target that someone asks about into a dataset of one sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gradmill.data.config import DataConfig
from gradmill.data.rows import cells
from gradmill.data.source import Source
from gradmill.data.sources import open_source
from gradmill.errors import Refusal
from gradmill.extraction.config import GradientConfig
from gradmill.extraction.setup import Setup
from gradmill.tasks.batching.chat import is_chat
from gradmill.tasks.config import LANGUAGE_KINDS, data_needs


def question_setup(train: Setup, source: Source, gradient: GradientConfig, input: Any, target: Any) -> Setup:
    """The training run's setup, with the question for its data. `source` is the training data."""
    config = train.config
    if config.task.kind in LANGUAGE_KINDS and not isinstance(input, Mapping):
        data = _text_question(config.data, source, input, target)
    else:
        data = _row_question(train, input, target)
    asked = open_source(data, data_needs(config.model, config.task))
    config = replace(config, data=data, gradient=gradient, output=replace(config.output, extra=[]))
    return Setup(config, asked.describe(), train.names, quiet=True, drivers_source=asked)


def _text_question(train: DataConfig, source: Source, input: Any, target: Any) -> DataConfig:
    """The target continues the input. A model that was trained on chats gets the input as a user's turn."""
    if isinstance(input, str) and target is not None:
        first_row = source.head(1).columns.values()
        if any(is_chat(cells(column)[0]) for column in first_row):
            input = [{"role": "user", "content": input}]
    sample = {"input": input} | ({} if target is None else {"completion": target})
    completion = None if target is None else "completion"
    return DataConfig(build=[sample], input="input", target=completion, max_length=train.max_length, truncate="none")


def _row_question(train: Setup, input: Any, target: Any) -> DataConfig:
    """A row like those of the training data, read in the same way."""
    data, facts = train.config.data, train.facts
    inputs, targets = facts.input or data.input, facts.target or data.target
    if isinstance(input, Mapping):
        sample = dict(input)
    elif data.template is not None:
        sample, inputs, data = {"input": input}, "input", replace(data, template=None)
    else:
        sample = _named("input", inputs, input)
    if target is not None:
        sample |= _named("target", targets, target)
    return DataConfig(
        build=[sample],
        input=inputs if data.template is None else None,
        target=targets,
        classes=data.classes or facts.classes,
        **{key: getattr(data, key) for key in ("template", "shape", "categories", "transform", "collate")},
        truncate="none" if data.splits_documents else data.truncate,  # a question is one row
        **{key: getattr(data, key) for key in ("max_length", "add_eos", "empty_as_nan")},
    )


def _named(role: str, columns: Any, value: Any) -> dict[str, Any]:
    if isinstance(columns, Mapping) and len(columns) == 1:
        (columns,) = columns.values()
    if isinstance(columns, str):
        return {columns: value}
    if isinstance(columns, list) and not isinstance(value, str) and getattr(value, "__len__", int)() == len(columns):
        return dict(zip(columns, value))
    raise Refusal(
        f"The training data's {role} is not one column, so the question must name its columns. "
        'Give the whole row as the input, as in {"image": "cat.png", "label": "cat"}.'
    )
