"""Hugging Face models, their tokenizers and image processors, and PEFT adapters."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gradmill import uris
from gradmill.errors import GradmillError, Refusal
from gradmill.targets import require
from gradmill.tasks.config import ModelConfig

log = logging.getLogger(__name__)

_AUTO_CLASSES = {"causal_lm": ["CausalLM"], "seq2seq": ["Seq2SeqLM"]}
_CLASSIFIERS = ["SequenceClassification", "ImageClassification", "AudioClassification"]
_HUB_OPTIONS = ("revision", "subfolder", "cache_dir", "token", "local_files_only")


def is_transformer(model: nn.Module) -> bool:
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def class_names(config: ModelConfig) -> list[str] | None:
    labels = getattr(_architecture(config), "id2label", None) or {}
    names = [str(labels[index]) for index in sorted(labels)]
    return None if all(name.startswith("LABEL_") for name in names) else names


def load_pretrained(config: ModelConfig, kind: str, dtype: torch.dtype, quiet: bool) -> nn.Module:
    name = _base_name(config)
    model_class = _model_class(_architecture(config), kind, name)
    with _loading(f"model.pretrained {name}"):
        model, report = model_class.from_pretrained(
            name,
            dtype=dtype,
            output_loading_info=True,
            weights_only=not config.trust_pickle,
            **_trust(config, model_class),
            **config.options,
        )
    if report["missing_keys"] and not (quiet or config.checkpoint or config.adapter):
        missing = ", ".join(sorted(report["missing_keys"])[:6])
        log.warning("%s has no weights for %s. They are random, and the same on every worker.", name, missing)
    return model


def load_adapter(model: nn.Module, name: str) -> nn.Module:
    """Afterwards only the adapter's parameters require gradients, which makes them the default selection."""
    peft = require("peft", "model.adapter")
    with _loading(f"model.adapter {name}"), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        is_prompt = peft.PeftConfig.from_pretrained(name).is_prompt_learning
        adapted = peft.PeftModel.from_pretrained(model, name, is_trainable=not is_prompt, torch_device="cpu")
    if is_prompt:
        adapted.prompt_encoder.requires_grad_(True)
    return adapted


def load_processor(config: ModelConfig, model: nn.Module) -> Any:
    """The tokenizer or image processor, or None: data that is token ids or pixels already needs neither."""
    if config.processor is None and config.build is not None:
        return None
    kinds = {"input_ids": ["AutoTokenizer"], "pixel_values": ["AutoImageProcessor"]}
    classes = kinds.get(getattr(model, "main_input_name", ""), ["AutoTokenizer", "AutoImageProcessor"])
    places = [config.processor] if config.processor else [config.adapter, _base_name(config)]
    failure = None
    for place in filter(None, places):
        options = _hub_options(config) if place == config.pretrained else {}
        for name in classes:
            try:
                with _loading(f"model.processor {place}") as transformers:
                    processor = getattr(transformers, name).from_pretrained(
                        place, trust_remote_code=config.trust_remote_code, **options
                    )
            except Refusal as error:
                failure = failure or error
                continue
            # For a folder with no tokenizer's files, transformers makes one that knows only its special tokens.
            if not is_tokenizer(processor) or len(processor) > len(processor.get_added_vocab()) + 1:
                return processor
    if config.processor:
        raise failure or Refusal(f"model.processor {config.processor} holds no tokenizer or image processor.")
    return None


def is_tokenizer(processor: Any) -> bool:
    return hasattr(processor, "convert_ids_to_tokens")


def _base_name(config: ModelConfig) -> str:
    if config.pretrained is not None:
        return config.pretrained
    with _loading(f"model.adapter {config.adapter}"):
        name = require("peft", "model.adapter").PeftConfig.from_pretrained(config.adapter).base_model_name_or_path
    if not name:
        raise Refusal(f"The adapter {config.adapter} does not name its base model. Set model.pretrained.")
    return str(name)


def _architecture(config: ModelConfig) -> Any:
    name = _base_name(config)
    with _loading(f"model.pretrained {name}") as transformers:
        return transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=config.trust_remote_code, **config.options
        )


def _model_class(architecture: Any, kind: str, name: str) -> Any:
    transformers = require("transformers", "model.pretrained")
    own = next(iter(getattr(architecture, "architectures", None) or []), "")
    remote = getattr(architecture, "auto_map", None) or {}
    if kind == "causal_lm" and (own.endswith("ForMaskedLM") or getattr(architecture, "is_encoder_decoder", False)):
        raise Refusal(f"{name} is a {own or 'sequence-to-sequence model'}, which task.kind=causal_lm does not fit.")
    as_saved = kind == "custom" or (kind not in _AUTO_CLASSES and "Classification" in own)
    if as_saved and own and hasattr(transformers, own):
        return getattr(transformers, own)
    for auto, target in remote.items() if as_saved else ():
        if auto.startswith("AutoModel") and target.endswith(f".{own}"):
            return getattr(transformers, auto)
    for head in _AUTO_CLASSES.get(kind, _CLASSIFIERS):
        auto = getattr(transformers, f"AutoModelFor{head}")
        if type(architecture) in auto._model_mapping or auto.__name__ in remote:
            return auto
    raise Refusal(f"{name} is a {architecture.model_type} model, which has no head for task.kind={kind}.")


def _trust(config: ModelConfig, model_class: Any) -> dict[str, bool]:
    return {"trust_remote_code": config.trust_remote_code} if model_class.__name__.startswith("Auto") else {}


def _hub_options(config: ModelConfig) -> dict[str, Any]:
    return {key: value for key, value in config.options.items() if key in _HUB_OPTIONS}


@contextmanager
def _loading(what: str) -> Iterator[Any]:
    """Gives transformers without its progress bars and reports, and turns its errors into refusals."""
    transformers = require("transformers", what.partition(" ")[0])
    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield transformers
    except (GradmillError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            reason = "it comes with code of its own. Set model.trust_remote_code=true if you trust it."
        elif "weights_only" in str(error):
            reason = "its pickle could run code. Set model.trust_pickle=true if you trust it."
        raise Refusal(uris.redact(f"Cannot load {what}: {reason}")) from None
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()
