"""Inside a worker process: pins the device, caps the memory, builds the worker and hands it items."""

import logging
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil

from gradmill.errors import GradmillError, Refusal
from gradmill.uris import redact

from . import probe
from .user_code import UserCode

log = logging.getLogger(__name__)


@dataclass
class Setup:
    """What all workers of a pool share."""

    factory: bytes  # pickled, because it may name the user's modules
    code: UserCode | None
    directory: str
    environment: dict[str, str]
    memory_cap: int | None
    shared: probe.Probe | None


@dataclass
class Failure:
    """An exception as plain data, since its class may not survive the way to the driver."""

    summary: str
    trace: str
    error: GradmillError | None
    out_of_memory: bool


class Host:
    def __init__(self) -> None:
        self.worker: Any = None
        self.shrinks = 0
        self.beats = 0  # grows while there is progress
        self.rows = 0  # of the current item

    def start(self, setup: Setup, threads: int, gpus: float, memory: int) -> str | Failure:
        """Returns where the worker runs, in words."""
        return _guarded(lambda: self._start(setup, threads, gpus, memory))

    def run(self, item: Any, shrinks: int) -> Any:
        def work() -> Any:
            while self.shrinks < shrinks and hasattr(self.worker, "shrink"):
                self.worker.shrink()
                self.shrinks += 1
            return self.worker(item, self._progress)

        try:
            return _guarded(work)
        finally:
            self.rows = 0

    def pulse(self) -> tuple[int, int]:
        return self.beats, self.rows

    def _progress(self, rows: int = 0) -> None:
        self.beats += 1
        self.rows += rows

    def _start(self, setup: Setup, threads: int, gpus: float, memory: int) -> str:
        os.environ.update(setup.environment, OMP_NUM_THREADS=str(threads))
        if os.path.isdir(setup.directory):
            os.chdir(setup.directory)
        if setup.shared:
            setup.shared.check()
        if setup.code:
            setup.code.install()
        device = _pin_gpu(gpus, setup.memory_cap) if gpus else "cpu"
        factory = pickle.loads(setup.factory)
        if setup.memory_cap and device == "cpu":
            memory = _cap_memory(setup.memory_cap)
        else:
            memory -= psutil.Process().memory_info().rss
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        if arrow := sys.modules.get("pyarrow"):
            arrow.set_cpu_count(threads)
        self._progress()
        self.worker = factory(device, max(memory, 2**26))
        where = f"GPU {os.environ.get('CUDA_VISIBLE_DEVICES')}" if gpus else f"{threads} thread{'s' * (threads > 1)}"
        return f"{socket.gethostname()}, pid {os.getpid()}, {where}"


def _guarded(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except (Exception, SystemExit) as error:
        summary, trace = redact(f"{type(error).__name__}: {error}"), redact(traceback.format_exc())
        ours = error.with_traceback(None) if isinstance(error, GradmillError) else None
        return Failure(summary, trace, ours, _is_out_of_memory(error))


def _is_out_of_memory(error: BaseException) -> bool:
    if "torch" not in sys.modules:
        return isinstance(error, MemoryError)
    from gradmill.errors import is_out_of_memory

    return is_out_of_memory(error)


def _pin_gpu(share: float, cap: int | None) -> str:
    """Ray has hidden every GPU but this worker's own."""
    import torch

    if not torch.cuda.is_available():
        log.warning("Ray gave this worker a GPU, but torch %s sees none, so it computes on the CPU.", torch.__version__)
        return "cpu"
    fraction = min(share, cap / torch.cuda.get_device_properties(0).total_memory if cap else 1)
    if fraction < 1:
        torch.cuda.set_per_process_memory_fraction(float(fraction), 0)
    return "cuda:0"


def _cap_memory(cap: int) -> int:
    """Makes allocations fail where they would take the resident size past `cap`. Returns the bytes left."""
    import resource

    import torch  # noqa: F401 - its libraries reserve far more address space than they use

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
