"""A worker's peak memory while `kronecker` scores every parameter of distilgpt2, for training sets of several sizes.

    python -m benchmarks.valuation_memory [--rows N ...] [--queries N] [--tokens N] [--cap SIZE]

It runs the real command on the embedded Ray, with one worker. The model is downloaded on first use.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import yaml

PRETRAINED, VOCABULARY = "distilbert/distilgpt2", 50257


def write_job(folder: Path, rows: int, options: argparse.Namespace) -> Path:
    random = np.random.default_rng(0)
    for name, count in (("query", options.queries), ("train", rows)):
        ids = random.integers(VOCABULARY, size=(count, options.tokens))
        pd.DataFrame({"input_ids": list(ids)}).to_parquet(folder / f"{name}.parquet")
    job = {
        "model": {"pretrained": PRETRAINED},
        "data": {"path": str(folder / "train.parquet")},
        "query": {"path": str(folder / "query.parquet")},
        "task": {"kind": "causal_lm"},
        "gradient": {"form": "norm"},
        "score": {"method": "kronecker"},
        "cluster": {"workers": 1, "cpus_per_worker": 1, "worker_memory": options.cap},
        "output": {"path": str(folder / "run")},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    return folder / "job.yaml"


def watched(command: list[str]) -> tuple[int, float, int]:
    """The most that a worker held, the workers' CPU seconds, and how many workers there were."""
    driver, peak, seconds = psutil.Popen(command), 0, {}
    while driver.poll() is None:
        with suppress(psutil.Error):
            for process in driver.children(recursive=True):
                if "GradmillWorker" in " ".join(process.cmdline()):
                    peak = max(peak, process.memory_info().rss)
                    seconds[process.pid] = sum(process.cpu_times()[:2])
        time.sleep(0.5)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    return peak, sum(seconds.values()), len(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--queries", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--cap", default="6GB")
    options = parser.parse_args()
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(Path(folder), rows, options)
            peak, seconds, workers = watched([sys.executable, "-m", "gradmill.jobs.cli", "value", str(job)])
        print(
            f"{rows:,} rows: a peak of {peak / 1e9:.2f} GB, {seconds:.0f} CPU seconds, {workers} worker(s)", flush=True
        )


if __name__ == "__main__":
    main()
