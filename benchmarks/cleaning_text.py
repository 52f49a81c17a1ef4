"""The tutorial of docs/decisions.md: train on SST-2 with flipped labels, value, select, and train again.

    python -m benchmarks.cleaning_text FOLDER [--work FOLDER] [--seeds N]

FOLDER holds train.tsv and dev.tsv, with a sentence, a tab and 0 or 1 on each line.
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import gradmill
from benchmarks.rankings import show_rankings

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, FLIPPED, QUERIES, BATCH = 1000, 200, 300, 16


def batches(table: pd.DataFrame) -> list[Any]:
    """Sentences of like length go together, to pad little."""
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED)
    table = table.sort_values("text", key=lambda texts: texts.str.len(), kind="stable")
    groups = (table[start : start + BATCH] for start in range(0, len(table), BATCH))
    return [
        dict(tokenizer(rows.text.tolist(), padding=True, return_tensors="pt"), labels=torch.tensor(rows.label.tolist()))
        for rows in groups
    ]


def fine_tuned(table: pd.DataFrame, seed: int) -> Any:
    """One epoch, with the embeddings frozen."""
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=2).train()
    model.bert.embeddings.requires_grad_(False)
    steps = batches(table)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(steps))
    for index in torch.randperm(len(steps)):
        optimizer.zero_grad()
        model(**steps[index]).loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


@torch.no_grad()
def accuracy(model: Any, table: pd.DataFrame) -> float:
    return sum(int((model(**batch).logits.argmax(1) == batch["labels"]).sum()) for batch in batches(table)) / len(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--work", type=Path, default=Path("runs/cleaning_text"))
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    train, dev = (
        pd.read_csv(options.folder / name, sep="\t", names=["text", "label"], quoting=csv.QUOTE_NONE)
        for name in ("train.tsv", "dev.tsv")
    )
    train, dev = train.sample(SENTENCES, random_state=0, ignore_index=True), dev.sample(frac=1, random_state=0)
    train["flipped"] = np.random.default_rng(0).permutation(SENTENCES) < FLIPPED
    train["label"] ^= train["flipped"].astype(int)
    work, test = options.work, dev[QUERIES:]
    work.mkdir(parents=True, exist_ok=True)
    train.to_parquet(work / "train.parquet")
    dev[:QUERIES].to_parquet(work / "valid.parquet", index=False)

    model = fine_tuned(train, 0)
    scores = gradmill.value(
        model=model,
        data={"path": work / "train.parquet", "input": "text", "target": "label"},
        query=work / "valid.parquet",
        gradient={"last": 2, "form": "sketch", "dim": 1024},
        output={"path": work / "valued", "overwrite": True},
    )
    show_rankings(scores.values(), train["flipped"].to_numpy())
    tables = {"all rows": train, "random rows dropped": train.sample(SENTENCES - FLIPPED, random_state=1)}
    for by in ("value", "loss"):
        gradmill.select(work / "valued", by=by, drop=FLIPPED, to=work / f"by_{by}.parquet")
        tables[f"dropped by {by}"] = pd.read_parquet(work / f"by_{by}.parquet")
    for seed in range(options.seeds):
        for name, table in tables.items():
            trained = model if table is train and seed == 0 else fine_tuned(table, seed)
            print(
                f"seed {seed}, {name}: {table.flipped.sum()} flips, accuracy {accuracy(trained, test):.3f}", flush=True
            )


if __name__ == "__main__":
    main()
