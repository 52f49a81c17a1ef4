"""The tutorial of docs/decisions.md: train on SST-2 with flipped labels, value, select, and train again.

    python -m benchmarks.cleaning_text FOLDER [--work FOLDER]

FOLDER holds train.tsv and dev.tsv, with a sentence, a tab and 0 or 1 on each line. The classifier is a small network on
a frozen encoder's sentence embeddings, so that retraining is quick. The encoder is downloaded on first use.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import gradmill
from benchmarks.rankings import show_rankings

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, FLIPPED, QUERIES, SEEDS = 1000, 200, 300, 5


@torch.no_grad()
def embedded(texts: pd.Series) -> pd.Series:
    tokenizer, encoder = AutoTokenizer.from_pretrained(PRETRAINED), AutoModel.from_pretrained(PRETRAINED).eval()
    texts = texts.sort_values(key=lambda texts: texts.str.len())  # to pad little
    vectors: list[np.ndarray] = []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts.iloc[start : start + 32].tolist(), padding=True, return_tensors="pt")
        states = encoder(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors += list(F.normalize(states.sum(1)).numpy())
    return pd.Series(vectors, texts.index)


def prepare(folder: Path, work: Path) -> None:
    train, dev = (
        pd.read_csv(folder / name, sep="\t", names=["text", "label"], quoting=csv.QUOTE_NONE)
        for name in ("train.tsv", "dev.tsv")
    )
    train, dev = train.sample(SENTENCES, random_state=0), dev.sample(frac=1, random_state=0)
    train["flipped"] = np.random.default_rng(0).permutation(SENTENCES) < FLIPPED
    train["label"] ^= train["flipped"].astype(int)
    work.mkdir(parents=True, exist_ok=True)
    for name, table in {"train": train, "valid": dev[:QUERIES], "test": dev[QUERIES:]}.items():
        table.assign(embedding=embedded(table["text"])).to_parquet(work / f"{name}.parquet", index=False)


def tensors(table: pd.DataFrame) -> tuple[Tensor, Tensor]:
    return torch.tensor(np.stack(table["embedding"].tolist())), torch.tensor(table["label"].tolist())


def trained(table: pd.DataFrame, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    (x, y), model = tensors(table), nn.Sequential(nn.Linear(384, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/cleaning_text"))
    options = parser.parse_args()
    if not ((work := options.work) / "test.parquet").exists():
        prepare(options.folder, work)
    train, (x, y) = pd.read_parquet(work / "train.parquet"), tensors(pd.read_parquet(work / "test.parquet"))
    job = {
        "model": trained(train, 0),
        "data": {"path": work / "train.parquet", "input": "embedding", "target": "label", "keep": ["text"]},
        "query": work / "valid.parquet",
        "gradient": {"form": "sketch", "dim": 1024},
        "output": work / "valued",
    }
    show_rankings(gradmill.value(**job).values(), train["flipped"].to_numpy())
    tables = {"all rows": train, "random rows dropped": train.sample(SENTENCES - FLIPPED, random_state=1)}
    for by in ("value", "loss", "self_influence"):
        gradmill.select(work / "valued", by=by, drop=FLIPPED, to=work / f"by_{by}.parquet")
        tables[f"dropped by {by}"] = pd.read_parquet(work / f"by_{by}.parquet")
    for name, table in (tables | {"the flipped rows dropped": train[~train["flipped"]]}).items():
        found = [(trained(table, seed)(x).argmax(1) == y).float().mean().item() for seed in range(SEEDS)]
        print(f"{name}: {table.flipped.sum()} flips, accuracy {np.mean(found):.3f} ± {np.std(found):.3f}", flush=True)
    print(gradmill.evaluate(**job, evaluate={"train": lambda ids, seed: trained(train.iloc[ids], seed)}))


if __name__ == "__main__":
    main()
