"""Hugging Face models, with their tokenizers and image processors."""

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gradmill.errors import Refusal, listed
from gradmill.seeding import seeded
from gradmill.tasks.models.adapters import Adapter
from gradmill.tasks.models.config import ModelConfig
from gradmill.tasks.models.fitted_head import last_linear
from gradmill.tasks.models.heads import model_class
from gradmill.tasks.models.hub import loading
from gradmill.tasks.models.inspection import is_tokenizer
from gradmill.tasks.models.spreading import device_map

_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only")


class Pretrained:
    """The model that `model.pretrained` names, or else the one that the adapter was trained on."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self.adapter = None if config.adapter is None else Adapter(config.adapter)
        recorded = None if self.adapter is None else self.adapter.config.base_model_name_or_path
        if not (config.pretrained or recorded):
            raise Refusal(f"The adapter {config.adapter} does not name its base model. Set model.pretrained.")
        self.name = str(config.pretrained or recorded)
        self.options = dict(config.options)
        if self.adapter is not None and self.name == recorded and self.adapter.config.revision:
            self.options.setdefault("revision", self.adapter.config.revision)
        self._what = f"model.pretrained {self.name}"
        self._wants_new_head = bool({"num_labels", "id2label"} & self.options.keys())
        classes = None if self.adapter is None or self._wants_new_head else self.adapter.classes
        if classes is not None and classes != self._architecture().num_labels:
            self.options |= {"num_labels": classes, "ignore_mismatched_sizes": True}

    @cached_property
    def class_names(self) -> list[str] | None:
        labels = getattr(self._architecture(), "id2label", None) or {}
        names = [str(labels[index]) for index in sorted(labels)]
        return None if all(name.startswith("LABEL_") for name in names) else names

    def load(self, kind: str, devices: list[torch.device], warn: Callable[[str], None]) -> nn.Module:
        """The weights go straight to the devices, unless some are random: only the CPU draws the same everywhere."""
        architecture = self._architecture()
        adapted = None if self.adapter is None else self.adapter.base_class
        wants_new_head = self._wants_new_head or self.config.checkpoint is not None or self.config.fit_head
        chosen = model_class(architecture, kind, self.name, adapted, wants_new_head)
        model, random = self._read(chosen, self._placement(chosen, architecture, devices))
        if random and devices[0].type != "cpu":
            del model
            with seeded():
                model, random = self._read(chosen, {"use_kernels": False})
        if self.adapter is not None:
            random = [name for name in random if name not in self.adapter.shapes]
            tokenizer = self._processor_at(self.adapter.name, ["AutoTokenizer"])
            with loading(self._what):
                if untrained := self.adapter.resize_embeddings(model, len(tokenizer) if tokenizer else None):
                    warn(
                        f"The adapter's tokenizer adds tokens, and the adapter has no rows of {untrained[0]} for them."
                    )
        if self.config.fit_head:
            random = [name for name in random if name.rpartition(".")[0] != last_linear(model)[0]]
        if random and self.config.checkpoint is None:
            warn(
                f"{self.name} has no weights that fit {listed(random, 6)}, so they are random, and the same on every "
                "worker. The gradients and scores are those of an untrained layer, and say little about the data."
            )
        return model

    def processor(self, model: nn.Module) -> Any:
        for place in filter(None, [self.config.adapter, self.name]):
            if (found := self._processor_at(place, _processor_classes(model))) is not None:
                return found
        return None

    def hub_options(self, place: str) -> dict[str, Any]:
        return {key: value for key, value in self.options.items() if key in _HUB_OPTIONS and place == self.name}

    def _processor_at(self, place: str, classes: list[str]) -> Any:
        try:
            return _processor(place, classes, self.config.trust_remote_code, self.hub_options(place))
        except Refusal:
            return None

    def _architecture(self) -> Any:
        with loading(self._what) as transformers:
            trust = self.config.trust_remote_code
            return transformers.AutoConfig.from_pretrained(self.name, trust_remote_code=trust, **self.options)

    def _placement(self, chosen: Any, architecture: Any, devices: list[torch.device]) -> dict[str, Any]:
        if devices[0].type == "cpu":
            return {}
        # On a GPU, transformers would fetch kernels from the hub that are made for inference and hide their layers.
        plain = {"use_kernels": False}
        if len(devices) == 1:
            return plain | {"device_map": {"": devices[0]}}
        with loading(self._what), torch.device("meta"):
            build = chosen.from_config if _is_auto(chosen) else chosen._from_config
            outline = build(copy.deepcopy(architecture), **self._trust(chosen))
        return plain | {"device_map": device_map(outline, devices)}

    def _read(self, chosen: Any, placement: dict[str, Any]) -> tuple[nn.Module, list[str]]:
        """The model, and the names of the weights that were not saved, or were saved with another shape."""
        with loading(self._what):
            model, report = chosen.from_pretrained(
                self.name,
                dtype=getattr(torch, self.config.dtype),
                output_loading_info=True,
                weights_only=not self.config.trust_pickle,
                **self._trust(chosen),
                **placement | self.options,
            )
        return model, sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})

    def _trust(self, chosen: Any) -> dict[str, bool]:
        return {"trust_remote_code": self.config.trust_remote_code} if _is_auto(chosen) else {}


def load_processor(config: ModelConfig, model: nn.Module) -> Any:
    """The tokenizer or image processor, or None: data that is token ids or pixels already needs neither."""
    if config.processor is None:
        is_live = config.build is model or (config.fit_head and isinstance(config.build, nn.Module))
        if is_live and (origin := getattr(model, "name_or_path", None)):  # a live transformer
            with suppress(Refusal):
                return _processor(origin, _processor_classes(model), config.trust_remote_code, {})
        return Pretrained(config).processor(model) if config.build is None else None
    if not isinstance(config.processor, str):
        if not callable(config.processor):
            raise Refusal(f"model.processor is {config.processor!r}. Give a name or a folder.")
        return config.processor
    options = Pretrained(config).hub_options(config.processor) if config.build is None else {}
    return _processor(config.processor, _processor_classes(model), config.trust_remote_code, options)


def _processor_classes(model: nn.Module) -> list[str]:
    kinds = {"input_ids": ["AutoTokenizer"], "pixel_values": ["AutoImageProcessor"]}
    return kinds.get(getattr(model, "main_input_name", ""), ["AutoTokenizer", "AutoImageProcessor"])


def _processor(place: str, classes: list[str], trusted: bool, options: dict[str, Any]) -> Any:
    failure = None
    for name in classes:
        try:
            with loading(f"model.processor {place}") as transformers:
                processor = getattr(transformers, name).from_pretrained(place, trust_remote_code=trusted, **options)
        except Refusal as error:
            failure = failure or error
            continue
        # For a folder with no tokenizer's files, transformers makes one that knows only its special tokens.
        if not is_tokenizer(processor) or len(processor) > len(processor.get_added_vocab()) + 1:
            return processor
    raise failure or Refusal(f"model.processor {place} holds no tokenizer or image processor.")


def _is_auto(chosen: Any) -> bool:
    return hasattr(chosen, "_model_mapping")
