"""Reads YAML so that names and labels stay as they were typed.

YAML takes `NO` for false, `3.10` for 3.1 and `010` for 8. As a country, a class or a column, each is a word.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import yaml
from omegaconf import OmegaConf

_SECTIONS = ("data", "query")
_NAMING_KEYS = ("classes", "categories", "columns", "keep", "id", "input", "target")


def load(file: Any) -> Any:
    """As `OmegaConf.load`, from a path or an open file."""
    if not hasattr(file, "read"):
        with open(file, encoding="utf-8") as opened:
            return load(opened)
    stream: IO[str] = file
    root = yaml.compose(stream)
    if root is None:
        return OmegaConf.create()
    _quote_names(root)
    return OmegaConf.create(yaml.serialize(root, allow_unicode=True))


@contextmanager
def used_by_hydra() -> Iterator[None]:
    """Hydra reads the files of a `defaults` list itself, and has no setting for how."""
    original = vars(OmegaConf)["load"]
    OmegaConf.load = staticmethod(load)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        OmegaConf.load = original  # type: ignore[method-assign]


def _quote_names(section: yaml.Node) -> None:
    for key, value in section.value if isinstance(section, yaml.MappingNode) else ():
        if key.value in _SECTIONS:
            _quote_names(value)
        elif key.value in _NAMING_KEYS:
            _quote(value)


def _quote(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _quote(item)
    elif isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            _quote(key)
            _quote(value)
    elif isinstance(node, yaml.ScalarNode) and not node.style and not node.tag.endswith((":null", ":merge")):
        with suppress(yaml.YAMLError, ValueError):
            if str(yaml.safe_load(node.value)).lower() == node.value.lower() and not node.tag.endswith(":str"):
                return  # `true` and `12` lose nothing as a boolean and a number
        node.tag, node.style = "tag:yaml.org,2002:str", '"'
