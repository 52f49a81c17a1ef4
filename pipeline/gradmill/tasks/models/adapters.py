"""PEFT adapters, and what they record of the model that they were trained on."""

import warnings
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gradmill.targets import require
from gradmill.tasks.models.hub import loading

_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
    "CAUSAL_LM": "CausalLM",
    "SEQ_2_SEQ_LM": "Seq2SeqLM",
}
_CLASS_LAYERS = (
    "classifier.weight",
    "score.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
)


class Adapter:
    def __init__(self, name: str) -> None:
        self.name, self._what = name, f"model.adapter {name}"
        self._peft = require("peft", "model.adapter")
        with loading(self._what):
            self.config = self._peft.PeftConfig.from_pretrained(name)

    @property
    def base_class(self) -> str | None:
        """The name in transformers of the class that it was trained on, or of the Auto class that gives it."""
        if head := _HEADS.get(getattr(self.config.task_type, "value", self.config.task_type)):
            return f"AutoModelFor{head}"
        return (self.config.auto_mapping or {}).get("base_model_class")

    @property
    def classes(self) -> int | None:
        """The outputs of the classifier that was saved with it."""
        if self.config.modules_to_save and (self.base_class or "").endswith("Classification"):
            return next((shape[0] for key, shape in self.shapes.items() if key.endswith(_CLASS_LAYERS)), None)
        return None

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of the weights that it holds, by their names in the base model."""
        with loading(self._what):
            weights = self._peft.load_peft_weights(self.name, device="cpu")
        names = (key.removeprefix("base_model.model.").removeprefix("base_model.") for key in weights)
        return {name.replace(".base_layer.", "."): value.shape for name, value in zip(names, weights.values())}

    def resize_embeddings(self, model: Any, tokens: int | None) -> list[str]:
        """Gives the model the vocabulary that the adapter was trained with. `tokens` is that of its tokenizer.

        Returns the names of the weights whose new rows nobody trained. Those rows are the mean of the others.
        """
        if getattr(model, "main_input_name", None) != "input_ids":
            return []
        names = {id(module): name for name, module in model.named_modules()}
        table = model.get_input_embeddings()
        name, before = f"{names[id(table)]}.weight", len(table.weight)
        size = self.shapes[name][0] if name in self.shapes else max(tokens or 0, before)
        if size == before:
            return []
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
            with torch.no_grad():
                layer.weight[before:] = layer.weight[:before].cpu().mean(0).to(layer.weight.device)
        return [] if name in self.shapes else [name]

    def applied_to(self, model: nn.Module) -> nn.Module:
        """Afterwards only the adapter's parameters require gradients, which makes them the default selection."""
        is_prompt = self.config.is_prompt_learning
        with loading(self._what), warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys.*")
            adapted = self._peft.PeftModel.from_pretrained(
                model, self.name, is_trainable=not is_prompt, torch_device="cpu"
            )
        if is_prompt:
            adapted.prompt_encoder.requires_grad_(True)
        return adapted
