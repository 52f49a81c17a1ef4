"""The peak memory of `gradmill select`, on a quarter of a million rows and on a million.

python -m benchmarks.selection
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import gradmill

# The kernel's own record, since `getrusage` would count the memory of the process that started this one.
MEASURED = "import sys; from gradmill.jobs.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"


def main() -> None:
    for rows in (250_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            folder, random = Path(name), np.random.default_rng(0)
            table = pd.DataFrame(random.normal(size=(rows, 2)), columns=["a", "b"])
            table.assign(y=np.arange(rows) % 2, note="some text " * 10).to_csv(folder / "train.csv", index=False)
            data = {"path": folder / "train.csv", "input": ["a", "b"], "target": "y"}
            gradmill.value(model=torch.nn.Linear(2, 2), data=data, output=folder / "valued")
            for to in ("best.csv", "best.parquet"):
                words = [
                    "select",
                    f"{folder}/valued",
                    "--by=loss",
                    "--keep=10%",
                    "--within=label",
                    f"--to={folder / to}",
                ]
                printed = subprocess.check_output([sys.executable, "-c", MEASURED, *words], text=True)
                peak = int(re.findall(r"VmHWM:\s*(\d+)", printed)[0]) / 1024
                print(f"{rows:,} rows: {peak:.0f} MiB. {printed.splitlines()[0]}", flush=True)


if __name__ == "__main__":
    main()
