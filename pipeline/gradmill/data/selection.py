"""Which columns a job reads, and what each is for."""

import glob
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradmill.data.columns import fields
from gradmill.data.columns.names import fits, match, named, plain, require_columns, roles
from gradmill.data.config import DataConfig, Needs, columns_of
from gradmill.data.rows import Column


class Header(NamedTuple):
    """The columns of one file."""

    place: str
    names: list[str]
    hint: str  # what to add when a column is missing


@dataclass
class Selection:
    input: Any  # with defaults and patterns resolved; None if only the user's code shows it
    target: Any
    label: str | None  # the column whose values may name classes
    required: list[str]  # every file must have these
    columns: list[str]  # all that are read


def select(config: DataConfig, needs: Needs, header: Header) -> Selection:
    place, names, hint = header
    if config.remakes_samples:
        input_, target, required = None, None, columns_of([config.id, config.keep])
        usual = columns_of(config.target) or ["label", "target"]
        has_label = config.transform and len(columns_of(config.target)) < 2
        label = next(iter(match(usual, names, place)), None) if has_label else None
    else:
        require_columns([name for name in named(config) if not glob.has_magic(name)], names, place, hint)
        input_, target = roles(config, needs, names, place)
        inputs = input_ if config.template is None else [name for name in named(config) if not glob.has_magic(name)]
        required = columns_of([config.id, inputs, target, config.keep, list(config.categories)])
        label = target if isinstance(target, str) else None
    columns = required
    if config.remakes_samples or needs.all_columns:
        found = match([*required, *named(config)], names, place)
        taken = set(found.values())
        columns = [*found, *(name.strip() for at, name in enumerate(names) if at not in taken)]
    label = label if needs.classes and label in columns else None
    return Selection(input_, target, label, columns_of([required, label]), columns)


def named_fields(
    config: DataConfig, header: Header, first_cells: Callable[[list[str]], Mapping[str, Column]]
) -> dict[str, list[str]]:
    """The fields of structs that the config names, each with its column and its keys. No other becomes a column."""
    dotted = [name for name in named(config) if "." in name]
    found = match(dotted, header.names, header.place)
    wanted = [name for name in dotted if name not in found]
    parents = [name for name in header.names if any(plain(each).startswith(f"{plain(name)}.") for each in wanted)]
    paths = {}
    for parent, column in first_cells(parents).items() if parents else ():
        for keys, is_leaf in fields.paths_in(column):
            name = ".".join([parent, *keys])
            for each in wanted:
                if plain(each) == plain(name):
                    paths[each] = [parent, *keys]
                elif is_leaf and glob.has_magic(each) and fits(name, each):
                    paths[name] = [parent, *keys]
    return paths
