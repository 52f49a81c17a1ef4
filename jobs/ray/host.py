"""Inside a worker process: it takes its devices, caps its memory, and does what the driver sends."""

import logging
import math
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from gradmill.errors import Refusal
from gradmill.stages.stage import Failure
from gradmill.stages.worker import Worker

from ..configuration.user_code import UserCode
from .shipping import unpack

log = logging.getLogger(__name__)


@dataclass
class HostSetup:
    """What all workers of a pool share."""

    live: bytes  # still pickled, because it may name the user's modules
    code: UserCode | None
    directory: str
    environment: dict[str, str]
    memory_cap: int | None


class Host:
    worker: Worker

    def __init__(self) -> None:
        self.live: list[object] | None = None
        self.beats = 0  # grows while there is progress
        self.rows = 0  # the rows that it has done of the current item

    def prepare(self, setup: HostSetup, stage: bytes, threads: int, gpus: float, memory: int) -> str | Failure:
        """Returns where the worker runs, in words."""

        def prepare() -> str:
            if self.live is None:
                self.live = self._start(setup, threads, gpus, memory)
            work = unpack(stage, self.live)
            self._use_threads(threads)
            self.worker.begin(work)
            self._use_threads(threads)  # again, in case the work has only now imported torch
            where = f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}" if gpus else f"threads: {threads}"
            return f"{socket.gethostname()}, pid {os.getpid()}, {where}"

        return _guarded(prepare)

    def run(self, item: Any, shrinks: int) -> Any:
        try:
            return _guarded(lambda: self.worker.run(item, shrinks))
        finally:
            self.rows = 0

    def pulse(self) -> tuple[int, int]:
        return self.beats, self.rows

    def _progress(self, rows: int) -> None:
        self.beats += 1
        self.rows += rows

    def _start(self, setup: HostSetup, threads: int, gpus: float, memory: int) -> list[object]:
        os.environ.update(setup.environment, OMP_NUM_THREADS=str(threads))
        if os.path.isdir(setup.directory):
            os.chdir(setup.directory)
        if setup.code:
            setup.code.install()
        live = unpack(setup.live)
        devices = _pin_gpus(gpus, setup.memory_cap) if gpus else ["cpu"]
        if setup.memory_cap and devices == ["cpu"]:
            memory = _cap_memory(setup.memory_cap)
        else:
            memory -= psutil.Process().memory_info().rss
        self.worker = Worker(devices, max(memory, 2**26), progress=self._progress)
        return live

    def _use_threads(self, threads: int) -> None:
        self.worker.threads = threads
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        if arrow := sys.modules.get("pyarrow"):
            arrow.set_cpu_count(threads)
        self._progress(0)


def _guarded(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        return Failure.of(error)


def _pin_gpus(gpus: float, cap: int | None) -> list[str]:
    """Ray has hidden every GPU but this worker's own."""
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        log.warning("Ray gave this worker a GPU, but torch %s sees none, so it computes on the CPU.", torch.__version__)
        return ["cpu"]
    backend, indices = torch.get_device_module(accelerator), range(math.ceil(gpus))
    for index in indices:
        if (fraction := min(gpus, cap / backend.mem_get_info(index)[1] if cap else 1)) < 1:
            backend.set_per_process_memory_fraction(float(fraction), index)
    return [f"{accelerator.type}:{index}" for index in indices]


def _cap_memory(cap: int) -> int:
    """Makes allocations fail where they would take the resident size past `cap`. Returns the bytes left."""
    import resource

    # Their libraries reserve far more address space than they use, so they are loaded before the cap.
    import pyarrow.parquet  # noqa: F401
    import torch  # noqa: F401

    if sys.platform != "linux":
        log.warning("Only Linux enforces cluster.worker_memory. Here it sizes the chunks, and nothing more.")
        return cap - psutil.Process().memory_info().rss
    used = psutil.Process().memory_info()
    left = cap - used.rss
    if left < 2**26:
        raise Refusal(
            f"cluster.worker_memory is {cap / 1e6:.0f} MB, but Python, Ray and torch take {used.rss / 1e6:.0f} MB. "
            "Give that, the model's size, and a few hundred MB more."
        )
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = used.data + left
    resource.setrlimit(resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    return left
