"""Runs work items on Ray workers, whatever befalls those. Importing this does not import Ray."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import cluster, probe, user_code
from .config import ClusterConfig
from .host import Setup

Worker = Callable[[Any, Callable[[int], None]], Any]


@dataclass
class Work:
    """A job for the pool. An item may be run twice, so what it writes must appear atomically, under a fixed name.

    `make_worker(device, memory)` runs once in each worker process; `memory` is the bytes of host memory left for the
    model and its work. The worker is called as `worker(item, progress)`, and calls `progress(rows)` with the rows done
    since its last call, or 0 to show that it is alive. Its `shrink()`, if it has one, halves its chunks, and is
    called after workers have died. A GradmillError ends the job, but for a StorageError; other errors are retried.
    """

    make_worker: Callable[[str, int], Worker]
    items: Sequence[Any]
    on_result: Callable[[Any, Any], object]  # (item, result), on the driver, once for each item, in any order
    on_retry: Callable[[Any, str, bool], object] = lambda item, reason, out_of_memory: None
    rows: Callable[[Any], int] | None = None  # an item's size, for the progress bar
    name: Callable[[Any], str] = str  # an item's name, for messages
    output: str | None = None  # an existing folder that every worker must share with the driver
    footprint: int = 0  # the least memory that a worker needs, in bytes; it limits the default number of workers


def run_pool(config: ClusterConfig, work: Work) -> float:
    """Returns the seconds from the first worker's being ready to the last result. With no items it starts no Ray."""
    if not work.items:
        return 0.0
    code, directory = user_code.collect(), os.getcwd()
    address = cluster.resolve_address(config.address)
    cluster.connect(address)
    # Only now: `connect` has settings to make before Ray is imported.
    from ray import cloudpickle

    from .dispatcher import Dispatcher

    with probe.placed_in(work.output) if work.output and address else contextlib.nullcontext() as shared:
        environment = {name: os.environ[name] for name in config.env if name in os.environ}
        setup = Setup(cloudpickle.dumps(work.make_worker), code, directory, environment, config.memory_cap, shared)
        return Dispatcher(config, work, setup, embedded=address is None).run()
