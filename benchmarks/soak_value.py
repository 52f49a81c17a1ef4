"""Kills `value` at seeded random moments of each of its stages, resumes it, and checks its rows and its scores.

Each attempt is a fork of this process, which has imported torch already, so that a kill costs little.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gradmill
from tests.jobs.project import Project, plain_loop
from tests.valuation.synthetic import reference

ROWS, SHARD_ROWS = 120, 8
STAGES = ("train", "query", "scores")


def attempt(project: Project, output: Path) -> None:
    data = {"path": project.folder / "train.parquet", "input": "x", "target": "y"}
    keys = {"path": output, "shard_rows": SHARD_ROWS, "dtype": "float64"}
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        gradmill.value(model=project.model, data=data, query=data, output=keys)


def damage(project: Project, output: Path) -> np.ndarray:
    """The rows lost, doubled and changed, in both runs and in the table of values."""
    gradients = np.hstack(
        list(plain_loop(project.model, torch.tensor(project.inputs), torch.tensor(project.labels)).values())
    )
    expected, values = reference(gradients, gradients)[0].mean(1), pd.read_parquet(output / "scores/values")
    ids = values.sample_id
    changed = (~np.isclose(values.value, expected[ids], rtol=1e-7, atol=1e-12)).sum()
    in_values = ROWS - ids.nunique(), len(ids) - ids.nunique(), changed
    return np.sum([in_values, *(project.damage(pd.read_parquet(output / name)) for name in STAGES[:2])], axis=0)


def kill_in(stage: str, project: Project, output: Path, pause: float) -> str | None:
    """Kills one attempt a little after it has taken the stage's lock. Returns where it was, or None if it ended."""
    lock = output / stage / "_lock"
    lock.unlink(missing_ok=True)  # a killed attempt's
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(project, output))
    process.start()
    while process.is_alive() and not lock.exists():
        time.sleep(0.002)
    time.sleep(pause)
    process.kill()
    process.join()
    if process.exitcode not in (0, -signal.SIGKILL):
        raise SystemExit(f"An attempt ended with exit {process.exitcode}.")
    unfinished = [name for name in STAGES if not (output / name / "_SUCCESS").exists()]
    return unfinished[0] if process.exitcode and unfinished else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    draw, kills, found, valuations = random.Random(options.seed), Counter(), np.zeros(3, dtype=int), 0
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(scratch, ROWS, SHARD_ROWS)
        attempt(project, Path(scratch, "imports"))
        began = time.perf_counter()
        attempt(project, Path(scratch, "timed"))
        longest = (time.perf_counter() - began) / 4
        while kills.total() < options.kills:
            output, valuations = Path(scratch, f"value-{valuations}"), valuations + 1
            stage: str | None = STAGES[0]
            while stage and kills.total() < options.kills:
                if stage := kill_in(stage, project, output, draw.uniform(0, longest)):
                    kills[stage] += 1
            attempt(project, output)
            found += damage(project, output)
    print(
        f"{kills.total()} kills of {valuations} valuations: {', '.join(f'{kills[name]} in {name}' for name in STAGES)}"
    )
    print(f"Rows lost, doubled, changed: {', '.join(map(str, found))}.")
    raise SystemExit(bool(found.any()))


if __name__ == "__main__":
    main()
