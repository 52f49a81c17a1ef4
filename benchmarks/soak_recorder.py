"""Kills a recording loop at seeded random moments, resumes it, and checks every row after each kill.

The model is a linear classifier whose weights and batch are drawn from the step's number, so that each row has a closed
form. The loop is forked from this process, which has already imported torch.
"""

import argparse
import itertools
import multiprocessing
import random
import signal
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

import gradmill
from gradmill.store.health import verify

BATCH, INPUTS, CLASSES = 8, 40, 5
FLUSH_SECONDS = 0.02
LONGEST_LIFE = 0.2  # in seconds, from the fork, so that some kills come while the recording is being opened
KILLS_FOR_EACH_RECORDING = 10


class Damage(NamedTuple):
    lost: int
    doubled: int
    changed: int


def drawn(step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    draw = np.random.default_rng(step)
    return draw.normal(0, 0.2, (CLASSES, INPUTS)), draw.normal(size=(BATCH, INPUTS)), draw.integers(CLASSES, size=BATCH)


def expected_rows(step: int) -> np.ndarray:
    weight, x, y = drawn(step)
    odds = np.exp(x @ weight.T)
    errors = odds / odds.sum(1, keepdims=True) - np.eye(CLASSES)[y]
    return (errors[:, :, None] * x[:, None, :]).reshape(BATCH, -1)


def loop(folder: Path, flushed_steps: Any, steps: int | None = None) -> None:
    """Flushes by the timer, and now and then by hand. `flushed_steps` says how many steps `flush` has promised."""
    model = torch.nn.Linear(INPUTS, CLASSES, bias=False, dtype=torch.float64)
    with gradmill.Recorder(model, folder, form="full", resume=True, flush_seconds=FLUSH_SECONDS) as recorder:
        for step in itertools.islice(itertools.count(recorder.next_step), steps):
            model.weight.data, x, y = map(torch.from_numpy, drawn(step))
            recorder.backward(F.cross_entropy(model(x), y, reduction="none"))
            if step % 37 == 0:
                recorder.flush()
                flushed_steps.value = step + 1


def inspect(folder: Path, promised_steps: int) -> tuple[Damage, int]:
    """The damage, and the number of steps on disk. Parts are read as any Parquet reader would, without the manifest."""
    tables = [pq.read_table(part) for part in sorted(folder.glob("*.parquet"))]
    ids, steps, rows = (
        [value for table in tables for value in table[name].to_numpy()] for name in ("sample_id", "step", "gradient")
    )
    stored_steps = 1 + max(steps, default=-1)
    due = max(promised_steps, stored_steps)
    expected = [row for step in range(due) for row in expected_rows(step)]
    changed = sum(
        step != id // BATCH or not np.allclose(row, expected[id], rtol=1e-5, atol=1e-6)
        for id, step, row in zip(ids, steps, rows)
    )
    return Damage(len(set(range(due * BATCH)) - set(ids)), len(ids) - len(set(ids)), changed), stored_steps


def soak(folder: Path, kills: int, draw: random.Random) -> tuple[Damage, int]:
    """One recording: the worst damage seen after any kill or at its end, and its rows."""
    fork = multiprocessing.get_context("fork")
    flushed_steps = fork.RawValue("q", 0)
    found, stored_steps = [], 0
    for _ in range(kills):
        process = fork.Process(target=loop, args=(folder, flushed_steps))
        process.start()
        time.sleep(draw.uniform(0, LONGEST_LIFE))
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise SystemExit(f"The loop ended by itself, with exit {process.exitcode}.")
        if (folder / "_SUCCESS").exists():
            raise SystemExit("A recording that was killed has _SUCCESS.")
        damage, stored_steps = inspect(folder, max(flushed_steps.value, stored_steps))
        found.append(damage)
    loop(folder, flushed_steps, steps=2)
    damage, stored_steps = inspect(folder, stored_steps + 2)
    if not (verification := verify(folder)).ok:
        raise SystemExit(str(verification))
    return Damage(*map(max, zip(damage, *found))), stored_steps * BATCH


def main(kills: int = 100, seed: int = 0) -> Damage:
    draw = random.Random(seed)
    # A first recording with no kill loads every module, so that no fork has to.
    counts = [0] + [min(KILLS_FOR_EACH_RECORDING, left) for left in range(kills, 0, -KILLS_FOR_EACH_RECORDING)]
    with tempfile.TemporaryDirectory() as scratch:
        damages, rows = zip(*[soak(Path(scratch, str(number)), count, draw) for number, count in enumerate(counts)])
    damage = Damage(*map(sum, zip(*damages)))
    print(f"{kills} kills of the Recorder, {sum(rows):,} rows")
    print(f"Rows lost, doubled, changed: {damage.lost}, {damage.doubled}, {damage.changed}.")
    return damage


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    raise SystemExit(any(main(**vars(parser.parse_args()))))
