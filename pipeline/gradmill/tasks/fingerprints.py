"""Digests of a model's weights, settings and processor, by which a run knows whether it may be resumed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from gradmill.tasks.models.loading import LoadedModel


def of_model(loaded: LoadedModel, is_built: bool, renamed: Mapping[str, str]) -> dict[str, str]:
    """`renamed` maps parameters to the names that a stored run knows them by."""
    named = hashlib.sha256()
    for name, tensor in _weights(loaded.module):
        named.update(f"{renamed.get(name, name)}{tuple(tensor.shape)}{tensor.dtype}".encode())
        named.update(_bytes(tensor))
    found = {"weights": named.hexdigest()[:20], "weight values": of_weights(loaded.module)}
    if not is_built:
        found["model code"] = of_settings(loaded.module)
    if loaded.reference is not None:
        found["reference model"] = of_weights(loaded.reference)
    if loaded.processor is not None:
        found["processor"] = of_processor(loaded.processor)
    return found


def of_weights(model: nn.Module) -> str:
    """It leaves out their names, which a library may change between its releases."""
    digest = xxhash.xxh3_128()
    for _, tensor in _weights(model):
        digest.update(f"{tuple(tensor.shape)}{tensor.dtype}".encode())
        digest.update(_bytes(tensor))
    return digest.hexdigest()[:20]


def _weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # A buffer that is computed when the model is built may differ in its last bit between machines.
        owner, _, leaf = name.rpartition(".")
        if leaf not in getattr(attrgetter(owner)(model) if owner else model, "_non_persistent_buffers_set", ()):
            yield name, tensor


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
