"""What this process may compute on."""

import math
import os

from gradmill.errors import Refusal


def usable_cores() -> int:
    """Those that a scheduler such as Slurm has left to this process."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def local_devices(gpus: float | None) -> list[str]:
    """That many GPUs. By default one if there is any, and else the CPU."""
    if gpus == 0:
        return ["cpu"]
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None and accelerator.type == "mps":  # Apple's has no float64, which the norms need
        accelerator = None
    count = torch.get_device_module(accelerator).device_count() if accelerator else 0
    if gpus is not None and gpus > count:
        raise Refusal(f"cluster.gpus_per_worker is {gpus:g}, and torch sees {count} GPUs. Lower it, or leave it out.")
    return [f"{accelerator.type}:{index}" for index in range(math.ceil(gpus or 1))] if accelerator else ["cpu"]


def most_threads() -> int | None:
    """The user's limit on each process."""
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(given) or None if given.isdecimal() else None
