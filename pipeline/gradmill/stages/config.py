"""The `cluster` section of every config."""

import re
from dataclasses import dataclass, field
from typing import Any

from gradmill.errors import Refusal

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@dataclass
class ClusterConfig:
    address: str | None = None  # embedded Ray by default; else "auto" or a Ray address
    workers: int | None = None  # by default one for each GPU, else as the cores allow; 0 runs without Ray
    worker_memory: Any = None  # a cap for each worker, for example 2GB; on a GPU it caps the device's memory
    gpus_per_worker: float | None = None  # by default 1 where the cluster has GPUs; 0.5 shares one; 2 splits a model
    cpus_per_worker: int | None = None  # by default the cores are divided between the workers
    retries: int = 3  # how often one shard is tried again after a lost worker or an error
    stall_timeout: float = 600  # seconds without progress before a worker is replaced; doubles with each retry
    resource_timeout: float = 600  # seconds to wait while the cluster has room for no worker at all
    env: list[str] = field(default_factory=list)  # environment variables to copy to an existing cluster's workers

    @property
    def memory_cap(self) -> int | None:
        """`worker_memory` in bytes."""
        if self.worker_memory is None:
            return None
        match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", str(self.worker_memory).strip().lower())
        if not match or not float(match[1]):
            raise Refusal(f"cluster.worker_memory={self.worker_memory} is not a size. Write 2GB, 1.5GiB or 800MB.")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2]])

    def validate(self) -> None:
        for key in ("cpus_per_worker", "stall_timeout", "resource_timeout"):
            if (value := getattr(self, key)) is not None and not value > 0:
                raise Refusal(f"cluster.{key} must be above 0, not {value}.")
        for key in ("workers", "retries"):
            if (value := getattr(self, key)) is not None and value < 0:
                raise Refusal(f"cluster.{key} must be 0 or more, not {value}.")
        if (gpus := self.gpus_per_worker) is not None and not (0 <= gpus <= 1 or (gpus > 1 and gpus % 1 == 0)):
            raise Refusal(f"cluster.gpus_per_worker is {gpus}. Give a share of one GPU, or a whole number of them.")
        if self.memory_cap is not None and self.memory_cap < 10**6:
            raise Refusal(
                f"cluster.worker_memory={self.worker_memory} is {self.memory_cap} bytes. Add a unit, as in 2GB."
            )
