"""Runs the real `gradmill` command for the job benchmarks, and notes when things happen and what memory they take."""

import contextlib
import itertools
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import yaml
from torch import nn


def mlp(widths: list[int]) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def write_project(folder: Path, widths: list[int], rows: int, **sections: dict) -> Path:
    """An MLP with random weights, random samples in one Parquet file, and their config."""
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.save(mlp(widths).state_dict(), folder / "weights.pt")
    generator = np.random.default_rng(0)
    inputs = pa.FixedSizeListArray.from_arrays(generator.random(rows * widths[0], np.float32), widths[0])
    table = pa.table({"x": inputs, "y": generator.integers(widths[-1], size=rows)})
    pq.write_table(table, folder / "data.parquet", row_group_size=2**20 // widths[0], use_dictionary=False)
    layers = []
    for index, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
        layers += [{"_target_": "torch.nn.ReLU"}] * bool(index)
        layers.append({"_target_": "torch.nn.Linear", "in_features": fan_in, "out_features": fan_out})
    config = {
        "model": {
            "build": {"_target_": "torch.nn.Sequential", "_args_": layers},
            "checkpoint": str(folder / "weights.pt"),
        },
        "data": {"path": str(folder / "data.parquet"), "input": "x", "target": "y"},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(config | sections))
    return folder / "job.yaml"


@dataclass
class Timeline:
    """In seconds since the command began, and peak resident bytes."""

    ready: list[float] = field(default_factory=list)  # when each worker had loaded the model
    first_part: float = 0.0
    finished: float = 0.0
    ended: float = 0.0
    driver_memory: int = 0
    worker_memory: int = 0

    @property
    def working(self) -> float:
        """Start-up aside."""
        return self.finished - self.ready[0]


def extract(config: Path, output: Path, *overrides: str) -> Timeline:
    timeline, printed = Timeline(), []
    command = [sys.executable, "-m", "gradmill.jobs.cli", "extract", str(config), f"output.path={output}", *overrides]
    began = time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as driver:
        threading.Thread(target=_watch_memory, args=(psutil.Process(driver.pid), timeline), daemon=True).start()
        for line in driver.stdout or ():
            printed.append(line)
            if "Worker ready" in line:
                timeline.ready.append(time.time() - began)
    if driver.returncode:
        raise SystemExit("".join(printed))
    timeline.ended = time.time() - began
    timeline.first_part = min(part.stat().st_mtime for part in output.glob("part-*")) - began
    timeline.finished = (output / "_SUCCESS").stat().st_mtime - began
    return timeline


def _watch_memory(driver: psutil.Process, timeline: Timeline) -> None:
    while driver.is_running():
        with contextlib.suppress(psutil.Error, OSError, IndexError):
            timeline.driver_memory = peak_memory(driver.pid)
            for process in driver.children(recursive=True):
                if "GradmillWorker" in process.cmdline()[0]:
                    timeline.worker_memory = max(timeline.worker_memory, peak_memory(process.pid))
        time.sleep(0.5)


def peak_memory(pid: int) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
