"""How well scores predict the retraining of a language model, beside kronfluence's on the same model and retrainings.

    python -m benchmarks.valuation_lm TEXT [--cache FOLDER]

TEXT is WikiText-2's validation set as one file. The model is downloaded on first use, and the retrainings are kept in
the cache. Times are CPU seconds on one thread, from the checkpoint to the scores.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gradmill
from benchmarks.measure import reported
from benchmarks.valuation import every_score, show
from benchmarks.valuation_lm_truth import QUERY_BLOCKS, RETRAININGS, TRAIN_BLOCKS, LanguageTask
from benchmarks.valuation_truth import datamodeling_score

PEERS_LAYERS = ["*.layers.*.query_key_value.*", "*.layers.*.dense*.*"]


def ours(task: LanguageTask, folder: Path, model: dict[str, Any], gradient: dict[str, Any], **score: Any) -> np.ndarray:
    found = gradmill.value(
        model=model,
        data=[{"input_ids": block} for block in task.train.numpy()],
        query=[{"input_ids": block} for block in task.queries.numpy()],
        task={"kind": "causal_lm"},
        gradient=gradient,
        score={"top_k": TRAIN_BLOCKS // 2} | score,
        output=folder,
    )
    return every_score(found, TRAIN_BLOCKS, QUERY_BLOCKS)


def variants(checkpoints: list[Path]) -> Iterator[tuple[str, dict[str, Any], dict[str, Any], str]]:
    """Each one's name, `model`, `gradient` and method."""
    last, every, norm = {"pretrained": checkpoints[-1]}, {"checkpoints": checkpoints}, {"form": "norm"}
    yield "kronecker", last, norm, "kronecker"
    yield "kronecker, on the peer's layers", last, norm | {"params": PEERS_LAYERS}, "kronecker"
    yield f"kronecker, {len(checkpoints)} checkpoints", every, norm, "kronecker"
    yield "influence, sketches of 4,096", last, {"form": "sketch"}, "influence"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()) / "gradmill-valuation-lm")
    options = parser.parse_args()
    torch.set_num_threads(1)
    task = LanguageTask(options.text, options.cache)
    checkpoints, (kept, losses) = task.checkpoints(), task.retrainings()

    print(f"Linear datamodeling score, pythia-14m, {RETRAININGS} retrainings on random halves")
    for name, model, gradient, method in variants(checkpoints):
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            scores = ours(task, Path(folder), model, gradient, method=method)
            show(f"gradmill {name}", datamodeling_score(scores, kept, losses), time.process_time() - started)
    failures: list[str] = []
    with reported("kronfluence", failures), tempfile.TemporaryDirectory() as folder:
        from benchmarks.valuation_lm_peer import ekfac

        started = time.process_time()
        scores = ekfac(checkpoints[-1], task.train, task.queries, Path(folder))
        show("kronfluence EK-FAC", datamodeling_score(scores, kept, losses), time.process_time() - started)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
