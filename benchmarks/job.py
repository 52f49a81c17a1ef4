"""The whole job beside the engine alone, on sketch work: `python -m benchmarks.job`.

The engine has its samples in memory, its best batch size and one reused buffer. The job reads, batches, audits, writes
and records, on one Ray worker with the same number of threads.
"""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional as F

import gradmill
from benchmarks.commands import extract, mlp, write_project

WIDTHS = [256, 2048, 2048, 10]
BATCHES = (64, 256, 1024, 4096)
POOL_ROWS = 16384


def engine_timer() -> Callable[[int, float], float]:
    """A function from a batch size and some seconds to the engine's samples a second."""
    torch.manual_seed(0)
    inputs, labels = torch.rand(POOL_ROWS, WIDTHS[0]), torch.randint(WIDTHS[-1], (POOL_ROWS,))
    loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="none")  # noqa: E731
    engine = gradmill.Engine(mlp(WIDTHS), loss, sketch=gradmill.Sketch(dim=4096, seed=0))
    buffer = torch.zeros(max(BATCHES), engine.width)

    def rate(size: int, seconds: float) -> float:
        batches = itertools.cycle(zip(inputs.split(size), labels.split(size)))
        engine(next(batches), out=buffer[:size])
        began, rows = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            rows += len(engine(next(batches), out=buffer[:size]).loss)
        return rows / elapsed

    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of work for the job")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rate = engine_timer()
    best = max(BATCHES, key=lambda size: rate(size, options.seconds / 60))
    before = rate(best, options.seconds / 10)
    rows = int(before * options.seconds)
    with tempfile.TemporaryDirectory() as scratch:
        cluster = {"workers": 1, "gpus_per_worker": 0, "cpus_per_worker": options.threads}
        config = write_project(Path(scratch), WIDTHS, rows, gradient={"form": "sketch"}, cluster=cluster)
        timeline = extract(config, Path(scratch) / "run")
        phases = gradmill.open_run(Path(scratch) / "run").manifest.seconds
    engine = (before + rate(best, options.seconds / 10)) / 2
    job = rows / timeline.working
    print(f"Sketches of width 4,096, MLP {'-'.join(map(str, WIDTHS))}, {rows:,} samples, {options.threads} thread(s)")
    print(f"  engine alone, batches of {best}: {engine:,.0f} samples a second")
    print(f"  whole job, start-up aside:  {job:,.0f} samples a second, {job / engine:.0%} of the engine's rate")
    print(
        f"  {timeline.working:.1f} s of work: " + ", ".join(f"{name} {spent:.1f} s" for name, spent in phases.items())
    )


if __name__ == "__main__":
    main()
