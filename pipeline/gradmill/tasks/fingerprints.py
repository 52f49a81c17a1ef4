"""Digests of weights and of the user's code, by which a run knows whether it may be resumed."""

import ast
import hashlib
import inspect
import json
import sysconfig
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def of_weights(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # A buffer that is computed when the model is built may differ in its last bit between machines.
        owner, _, leaf = name.rpartition(".")
        if leaf not in model.get_submodule(owner)._non_persistent_buffers_set:
            digest.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
            digest.update(_bytes(tensor))
    return digest.hexdigest()[:20]


def of_code(*roots: Any) -> str:
    """Covers what the roots use from the user's own modules, and not comments, layout or unrelated functions."""
    walk = _Walk()
    for root in roots:
        walk.add(root)
    return hashlib.sha256("\n".join(walk.parts).encode()).hexdigest()[:20]


def of_settings(model: Any) -> str:
    """A transformer's and its adapter's settings that differ from the defaults, since they change its rows too."""
    own, usual = model.config.to_diff_dict(), {}
    with suppress(Exception):  # a composite model has no defaults
        usual = type(model.config)().to_dict()
    settings = [{key: value for key, value in own.items() if key not in usual or value != usual[key]}]
    for adapter in getattr(model, "peft_config", {}).values():
        usual = type(adapter)().to_dict()
        settings.append({key: value for key, value in adapter.to_dict().items() if value != usual.get(key)})
    return hashlib.sha256(json.dumps(_portable(settings), sort_keys=True, default=str).encode()).hexdigest()[:20]


def _portable(value: Any) -> Any:
    """Without what tells only where, or by which version, the settings were saved."""
    if isinstance(value, Mapping):
        aside = ("name_or_path", "_version", "revision", "auto_mapping")
        return {str(key): _portable(item) for key, item in value.items() if not str(key).endswith(aside)}
    if isinstance(value, set):
        return sorted(map(str, value))
    return [_portable(item) for item in value] if isinstance(value, list) else value


def of_processor(processor: Any) -> str:
    if hasattr(processor, "get_vocab"):
        special = sorted(map(str, processor.all_special_tokens))
        state = [sorted(processor.get_vocab().items()), special, processor.chat_template, processor("a").input_ids]
    else:
        state = [{key: value for key, value in processor.to_dict().items() if not key.endswith(("_type", "_class"))}]
    return hashlib.sha256(json.dumps(state, sort_keys=True, default=str).encode()).hexdigest()[:20]


def _bytes(tensor: Tensor) -> Any:
    dense = tensor.detach().cpu().to_dense().contiguous().reshape(-1)
    return dense.view(torch.uint8).numpy().data if dense.numel() else b""


class _Walk:
    def __init__(self) -> None:
        self.parts: list[str] = []
        self._seen: dict[int, Any] = {}

    def add(self, value: Any) -> None:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes):
            self.parts.append(repr(value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for part in self._inside(value):
                self.add(part)

    def _inside(self, value: Any) -> list[Any]:
        if isinstance(value, Tensor | np.ndarray):
            data = _bytes(value) if isinstance(value, Tensor) else repr(value.tolist()).encode()
            return [hashlib.sha256(data).hexdigest()]
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, list | tuple | set | frozenset):
            return sorted(map(str, value)) if isinstance(value, set | frozenset) else list(value)
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if inspect.ismethod(value):
            return [value.__name__, value.__self__]
        if inspect.isclass(value) or inspect.isroutine(value):
            return self._definition(inspect.unwrap(value))
        is_open = isinstance(value, nn.Module) or _is_users(type(value))
        state = getattr(value, "__dict__", {}) if is_open else {}
        kept = ("_parameters", "_buffers", "_modules")
        return [type(value), {key: item for key, item in state.items() if key in kept or not key.startswith("_")}]

    def _definition(self, value: Any) -> list[Any]:
        if not _is_users(value):
            return [getattr(value, "__qualname__", "")]
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
        except (OSError, TypeError, SyntaxError):  # made by exec, or a lambda within a longer statement
            code = getattr(value, "__code__", None)
            return [code.co_code, [c for c in code.co_consts if not inspect.iscode(c)]] if code else [value.__name__]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        scope = dict(getattr(value, "__globals__", None) or vars(inspect.getmodule(value)))
        if inspect.isfunction(value):
            scope |= inspect.getclosurevars(value).nonlocals
        used: list[Any] = [ast.unparse(tree)]
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and node.id in scope and not node.id.startswith("__"):
                used.append(scope[node.id])
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                module = scope.get(node.value.id)
                if isinstance(module, ModuleType) and _is_users(module):
                    used.append(getattr(module, node.attr, None))
        return used


def _is_users(value: Any) -> bool:
    module = inspect.getmodule(value)
    file = getattr(module, "__file__", None)
    if file is None:
        return inspect.isfunction(value)
    return not file.startswith(_LIBRARIES) and "site-packages" not in file
