"""Makes what the training set settled hold for the query set."""

import glob
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gradmill.data.columns.labels import name_of
from gradmill.data.columns.names import find_all, fits, folded, match, plain
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.facts import Facts
from gradmill.data.file_storage import FileStorage
from gradmill.data.source import Source
from gradmill.data.sources import open_source
from gradmill.errors import Refusal, listed


def query_config(query: DataConfig, training: Facts, needs: Needs | None = None) -> DataConfig:
    """The query's config with the training set's classes, columns and decimal mark. It reads the query set.

    Columns and the mark are set only where they would otherwise be read differently, since a stored run is refused
    once its settings change. `needs` are the task's, which know a pretrained model's class names.
    """
    needs = needs or _needs_behind(training, query)
    query = replace(query, classes=_classes(query, training))
    query = _with_columns(query, training, needs)
    query = _with_decimal_mark(query, training, needs)
    if query.classes is None and training.extreme_labels:
        _refuse_names_for_indices(open_source(query, needs).describe())
    return query


def _needs_behind(training: Facts, query: DataConfig) -> Needs:
    has_indices = bool(training.extreme_labels)
    return Needs(
        target=training.target is not None,
        classes=has_indices or training.classes is not None,
        indices=has_indices,
        all_columns=training.input is None and not query.remakes_samples,
    )


def _classes(query: DataConfig, training: Facts) -> list[Any] | None:
    """The query set may lack some classes, and would then number the rest differently. It may have its own names."""
    if not query.classes or not training.classes:
        return query.classes or training.classes
    trained = list(map(folded, training.classes))
    for index, name in enumerate(map(name_of, query.classes)):
        if folded(name) in trained and trained[index : index + 1] != [folded(name)]:
            raise Refusal(
                f"The class {name!r} has the index {trained.index(folded(name))} in the training set, and {index} in "
                "query.classes. Leave query.classes out, or list them in the same order."
            )
    return query.classes


def _with_columns(query: DataConfig, training: Facts, needs: Needs) -> DataConfig:
    if query.template is not None:
        return query
    for role in ("target", "input"):
        spec, settled = getattr(query, role), getattr(training, role)
        patterns = [name for name in columns_of(spec) if glob.has_magic(name)]
        if spec is not None and not patterns:
            continue
        source = open_source(query, needs)
        if query.remakes_samples:
            _refuse_other_matches(source, role, patterns, training)
        elif settled is not None and _must_pin(source, role, patterns, settled):
            query = replace(query, **{role: settled})
    return query


def _must_pin(source: Source, role: str, patterns: list[str], settled: Any) -> bool:
    columns, header = columns_of(settled), source.reader.header
    with suppress(Refusal):  # as when a column more leaves no default
        if _plainly(getattr(source.reader.selection, role)) == _plainly(settled):
            return False
    if patterns and not any(fits(name, pattern) for name in columns for pattern in patterns):
        return False  # the query set has a pattern of its own, for columns with other names
    found = match(columns, [*header.names, *source.reader.fields], header.place)
    missing = [name for name in columns if name not in found]
    if missing and patterns:
        raise Refusal(
            f"In the training set, data.{role} stands for {_shown(columns)}, and the query set's {header.place} has "
            f"no column {missing[0]!r}. Rename its columns, or list the ones that correspond in query.{role}."
        )
    return not missing


def _refuse_other_matches(source: Source, role: str, patterns: list[str], training: Facts) -> None:
    """A pattern is then matched against what the user's code returns, which follows the columns that it is given."""
    if not patterns:
        return
    trained, asked = (
        [names[at] for at in find_all(patterns, names, "")]
        for names in (training.columns, source.reader.selection.columns)
    )
    if trained and _plainly(trained) != _plainly(asked):
        raise Refusal(
            f"data.{role} matches {_shown(trained)} in the training set, and {_shown(asked)} in the query set. "
            f"List the columns in data.{role} instead of a pattern."
        )


def _with_decimal_mark(query: DataConfig, training: Facts, needs: Needs) -> DataConfig:
    storage = open_source(query, needs).storage
    if query.decimal or not training.decimal or not isinstance(storage, FileStorage):
        return query
    files = [storage.evidence(table.file.name) for table in storage.csv_tables()]
    if all(file.mark == training.decimal or not (file.mark or file.doubtful) for file in files):
        return query
    other = next((file for file in files if file.proofs and file.mark != training.decimal), None)
    if other is None:
        return replace(query, decimal=training.decimal)
    for file in files:
        if number := storage.evidence(file.file, whole=True).ambiguous:
            raise Refusal(
                f"The training set has a decimal {training.decimal}, and the query set's {other.file} a decimal "
                f"{other.mark}, so {number} of {file.file} can be read in two ways. Set query.decimal."
            )
    return query


def _refuse_names_for_indices(facts: Facts) -> None:
    if facts.classes is not None and facts.class_rule.startswith("sorted"):
        raise Refusal(
            f"The training set's labels are indices, and the query set's are names: {_shown(facts.classes)}. "
            "List the names in query.classes, in the order of the model's outputs."
        )


def _plainly(spec: Any) -> Any:
    if isinstance(spec, dict):
        return {key: _plainly(value) for key, value in spec.items()}
    return list(map(plain, spec)) if isinstance(spec, list) else spec and plain(spec)


def _shown(names: list[str]) -> str:
    return listed(names, 8)
