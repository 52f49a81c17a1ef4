"""What `gradmill plan` measures: a job's rate, a worker's memory, and how far rounding moves the rows."""

import resource
import sys
import time

import numpy as np
import torch
from tqdm import tqdm

from gradmill.engine.devices import peak_memory
from gradmill.errors import readable
from gradmill.extraction.compute import RowMaker
from gradmill.extraction.recheck import Computed, nudged
from gradmill.extraction.setup import Setup
from gradmill.extraction.sizes import window_rows
from gradmill.extraction.trial import is_too_large_for_the_driver
from gradmill.stages.worker import Worker
from gradmill.status import Status

_ENOUGH_SECONDS = 0.5  # a shorter window is mostly fixed costs


def estimate(setup: Setup, rows: int, row_bytes: int, worker: Worker) -> list[str]:
    """Lines for the plan of `rows` rows. It times the first rows, in windows that grow until one takes a while."""
    maker = RowMaker(setup, worker)
    if is_too_large_for_the_driver(maker.engine.model, row_bytes, worker):
        return ["Time:   not measured, since this model is too large for a trial on the driver"]
    count, most = 2, min(window_rows(row_bytes, worker.memory, worker.device), setup.facts.rows)
    while _timed(maker, count)[1] < _ENOUGH_SECONDS and count < most:
        count = min(8 * count, most)
    count, seconds = _timed(maker, count)  # again, since the first window of a size is audited

    threads = torch.get_num_threads()
    place = (
        f"{threads} CPU thread{'s' if threads > 1 else ''}" if worker.device == "cpu" else " and ".join(worker.devices)
    )
    lines = [
        f"Time:   about {tqdm.format_interval(rows * seconds / count)} for one worker, "
        f"which computed {count / seconds:,.1f} rows a second on {place}"
    ]
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_devices = [f"{readable(peak_memory(torch.device(name)))} on {name}" for name in worker.devices if name != "cpu"]
    lines.append(f"Memory: about {' and '.join([readable(host), *on_devices])} for each worker, at those rows' peak")
    if setup.config.model.dtype in ("bfloat16", "float16"):
        lines += _rounding(maker, min(count, 8), setup.config.model.dtype)
    return lines


def _timed(maker: RowMaker, count: int) -> tuple[int, float]:
    window = maker.source.head(count)
    buffer, started = maker.buffer(len(window)), time.perf_counter()
    maker(window, buffer)
    return len(window), time.perf_counter() - started


def _rounding(maker: RowMaker, count: int, dtype: str) -> list[str]:
    first = maker(maker.source.head(count), maker.buffer(count))
    with nudged(maker.engine.model):
        second = maker(maker.source.head(count), maker.buffer(count))
    good = [row for row, pair in enumerate(zip(first.status, second.status)) if set(pair) == {Status.OK}]
    if not good:
        return []
    moved = np.median(Computed.of(first, good).errors(Computed.of(second, good))[1])
    return [
        f"Rounding: in {dtype}, a change in each weight's last bit moves a row by about {moved:.1%}. "
        "If that is too coarse, set model.dtype=float32."
    ]
