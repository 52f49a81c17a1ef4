"""The loss that a model computes itself when it is given labels, as those of transformers do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradmill.tasks.models.inspection import takes


class OwnLoss:
    """Such a loss is a mean over the batch, so it is taken for one sample at a time.

    Each column that is named as an argument of the model's forward method is passed to it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._main_input = getattr(model, "main_input_name", "input")
        self._renamed: dict[str, str] = {}

    def name_columns(self, inputs: Any, target: Any) -> None:
        """`data.input` and `data.target` give the arguments that no column is named for."""
        named = dict(inputs) if isinstance(inputs, Mapping) else {self._main_input: inputs}
        self._renamed = {key: column for key, column in (named | {"labels": target}).items() if isinstance(column, str)}

    def __call__(self, model: nn.Module, sample: Mapping[str, Any]) -> Tensor:
        columns = {name: name for name in sample if takes(model, name)}
        columns |= {key: column for key, column in self._renamed.items() if column in sample}
        if "labels" not in columns and "label" in sample:
            columns["labels"] = "label"
        arguments = {key: sample[column] for key, column in columns.items()}
        if isinstance(labels := arguments.get("labels"), list) and isinstance(labels[0], Mapping):
            arguments["labels"] = [_annotations(labels[0], next(model.parameters()))]
        if takes(model, "use_cache"):
            arguments["use_cache"] = False
        loss = getattr(model(**arguments), "loss", None)
        if loss is None:
            raise ValueError(
                f"the model returns no `loss` when it is given {', '.join(columns) or 'nothing'}. Name a column "
                "for each argument of its forward method, such as `labels`"
            )
        return loss


def _annotations(labels: Mapping[str, Any], like: Tensor) -> dict[str, Tensor]:
    """A detector's labels for one image, as tensors. A table holds them as lists, which are empty without objects."""
    tensors = {}
    for name, value in labels.items():
        tensor = torch.as_tensor(value if isinstance(value, Tensor) else np.asarray(value), device=like.device)
        if name == "boxes":
            tensors[name] = tensor.reshape(-1, 4).to(like.dtype)
        else:
            tensors[name] = tensor.long() if name == "class_labels" else tensor
    return tensors
