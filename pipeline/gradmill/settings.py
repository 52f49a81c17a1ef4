"""Sets the keys of a config from plain Python values, and checks each one's name and type."""

import numbers
import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin

from gradmill.errors import Refusal, suggest

Section = TypeVar("Section")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list", dict: "a dict"}


def updated(section: Section, values: Any, prefix: str = "") -> Section:
    """A copy of a config dataclass with these keys set. `prefix` is its place in the config, such as `data.`."""
    if not isinstance(values, Mapping):
        raise Refusal(f"{prefix[:-1]} is a section. Give a dict of its keys, and not a {type(values).__name__}.")
    kinds = {field.name: field.type for field in fields(section)}  # type: ignore[arg-type]
    changes = {}
    for key, value in values.items():
        if key not in kinds:
            raise Refusal(f"There is no key {prefix}{key}. {suggest(str(key), kinds)}")
        if is_dataclass(kinds[key]):
            changes[key] = updated(getattr(section, key), value, f"{prefix}{key}.")
        else:
            changes[key] = _typed(value, kinds[key], prefix + key)
    return replace(section, **changes)  # type: ignore[type-var]


def _typed(value: Any, kind: Any, key: str) -> Any:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(kind, UnionType):
        return None if value is None else _typed(value, next(k for k in get_args(kind) if k is not NoneType), key)
    if kind is Any:
        return value
    if isinstance(kind, type) and is_dataclass(kind):
        return updated(kind(), value, f"{key}.")
    origin = get_origin(kind) or kind
    if getattr(value, "ndim", None) == (origin is list):  # an array or a tensor, where its values fit
        value = value.tolist()
    if origin is list and isinstance(value, list | tuple):
        return [_typed(item, get_args(kind)[0], key) for item in value]
    if origin is dict and isinstance(value, Mapping):
        return dict(value)
    if origin is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if origin in (int, float, str) and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            if origin is not int or float(value).is_integer():
                return origin(value)
        except (ValueError, OverflowError):
            pass
    raise Refusal(f"Wrong value for {key}: it takes {_WORDS[origin]}, and was given {str(value)[:80]!r}.")
