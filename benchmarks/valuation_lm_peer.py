"""kronfluence's EK-FAC on the language benchmark's model, with its own defaults."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from transformers import AutoModelForCausalLM

from benchmarks.valuation_lm_truth import block_losses

BATCH = 32


class Blocks(Task):
    def __init__(self, layers: list[str]) -> None:
        self.layers = layers

    def compute_train_loss(self, batch: Any, model: nn.Module, sample: bool = False) -> Tensor:
        (blocks,) = batch
        if not sample:
            return block_losses(model, blocks).sum()
        logits = model(input_ids=blocks, use_cache=False).logits[:, :-1].flatten(0, 1)
        labels = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
        return F.cross_entropy(logits, labels, reduction="sum") / (blocks.shape[1] - 1)

    def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
        return self.compute_train_loss(batch, model)

    def get_influence_tracked_modules(self) -> list[str]:
        return self.layers


def ekfac(checkpoint: Path, train: Tensor, queries: Tensor, folder: Path) -> np.ndarray:
    """The scores [train, queries], from the linear layers of the transformer's blocks."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and ".layers." in name]
    task = Blocks(layers)
    analyzer = Analyzer("lm", prepare_model(model, task), task, cpu=True, disable_tqdm=True, output_dir=str(folder))
    analyzer.fit_all_factors("ekfac", TensorDataset(train), BATCH, factor_args=FactorArguments())
    analyzer.compute_pairwise_scores(
        "scores",
        "ekfac",
        TensorDataset(queries),
        TensorDataset(train),
        per_device_query_batch_size=len(queries),
        per_device_train_batch_size=BATCH,
        score_args=ScoreArguments(damping_factor=None),  # its own rule: a tenth of each layer's mean eigenvalue
    )
    return analyzer.load_pairwise_scores("scores")["all_modules"].T.numpy()
