"""Finds and calls the user's own code by its dotted name, as Hydra's `instantiate` does, without Hydra."""

import traceback
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from gradmill.errors import GradmillError, Refusal, suggest

_EXTRAS = {"PIL": "images", "transformers": "hf", "peft": "hf"}


def locate(name: str) -> Any:
    """The object called `package.module.attribute`; a colon may stand for a dot."""
    parts = str(name).replace(":", ".").split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise Refusal(f"{name!r} is not a dotted name such as my_module.my_function.")
    found = _import(parts[0], name)
    if found is None:
        raise Refusal(f"Cannot find {name}: no module is called {parts[0]}. Put {parts[0]}.py beside the config file.")
    for depth, part in enumerate(parts[1:], start=1):
        owner = ".".join(parts[:depth])
        if hasattr(found, part):
            found = getattr(found, part)
        elif hasattr(found, "__path__") and (module := _import(f"{owner}.{part}", name)):
            found = module
        else:
            public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
            raise Refusal(f"Cannot find {name}: {owner} has no {part}. {suggest(part, public)}")
    return found


def instantiate(spec: Mapping[str, Any] | str) -> Any:
    """Calls `_target_` with `_args_` and the other keys, which may be targets too. `_partial_` defers the call."""
    if isinstance(spec, str):
        spec = {"_target_": spec}
    if "_target_" not in spec:
        raise Refusal(f"{dict(spec)} has no _target_ key to name the class or function to call.")
    name = spec["_target_"]
    target = locate(name)
    if not callable(target):
        raise Refusal(f"{name} is a {type(target).__name__}, and _target_ must be a class or a function.")
    build = _built if spec.get("_recursive_", True) else lambda value: value
    args = [build(value) for value in spec.get("_args_", ())]
    reserved = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
    kwargs = {key: build(value) for key, value in spec.items() if key not in reserved}
    if spec.get("_partial_"):
        return partial(target, *args, **kwargs)
    try:
        return target(*args, **kwargs)
    except (GradmillError, MemoryError):
        raise
    except Exception as error:
        raise Refusal(f"Calling {name} failed: {explain(error)}") from error


def require(module: str, purpose: str) -> Any:
    """Imports an optional dependency, or says how to install it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        raise Refusal(
            f"{purpose} needs {package}, which is not installed. "
            f'In gradmill\'s folder, run: pip install ".[{_EXTRAS[package]}]"'
        ) from None


def explain(error: BaseException) -> str:
    """An exception in one line, with the place in the user's code that raised it."""
    own = __file__.removesuffix("targets.py")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((own, "<")) and "/lib/python" not in frame.filename
    ]
    place = f" ({frames[-1].filename.rpartition('/')[2]}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}{place}"


def _built(value: Any) -> Any:
    if isinstance(value, Mapping):
        return instantiate(value) if "_target_" in value else {key: _built(item) for key, item in value.items()}
    return [_built(item) for item in value] if isinstance(value, list) else value


def _import(module: str, wanted: str) -> ModuleType | None:
    try:
        return import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == module:
            return None
        raise Refusal(f"Cannot load {wanted}: importing {module} failed: {explain(error)}") from error
