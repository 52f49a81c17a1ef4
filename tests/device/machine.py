"""The state of the stand-in accelerator: its memory, its counters, and whether an assert has spoiled it."""

import gc
import threading
import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

DEVICES = 2
_ROOMY = 16 << 30


@dataclass
class Counts:
    operations: Counter = field(default_factory=Counter)  # the launches, by name
    waited_in: Counter = field(default_factory=Counter)  # the operations that made the host wait, by name
    float64_elements: int = 0  # read or written by launches that compute in float64
    peak_bytes: int = 0  # on both devices together, beyond what they held when counting began

    @property
    def launches(self):
        return self.operations.total()

    @property
    def waits(self):
        return self.waited_in.total()


class Machine:
    def __init__(self):
        self.capacity = _ROOMY
        self.allocated = [0] * DEVICES
        self.peak = [0] * DEVICES
        self.fault = None
        self.second_device_used = False
        self._counting = []  # (the counts, the bytes held when they began)
        self._storages = set()
        self._lock = threading.RLock()

    def reset(self):
        """Forgets a failed assert and the memory limit."""
        self.fault = None
        self.capacity = _ROOMY
        if self.allocated[1]:
            gc.collect()
        self.second_device_used = self.allocated[1] > 0

    def limit_memory(self, size):
        """Each device holds at most `size` bytes, including what it holds now. None lifts the limit."""
        self.capacity = _ROOMY if size is None else size

    @contextmanager
    def counting(self):
        counts = Counts()
        self._counting.append((counts, sum(self.allocated)))
        try:
            yield counts
        finally:
            self._counting.pop()

    def require_sound(self):
        if self.fault:
            raise torch.AcceleratorError(f"sim error: device-side assert triggered ({self.fault})")

    def launched(self, name, tensors):
        for counts, _ in self._counting:
            counts.operations[name] += 1
            if any(tensor.ndim and tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
                counts.float64_elements += max(tensor.numel() for tensor in tensors)

    def waited(self, name):
        for counts, _ in self._counting:
            counts.waited_in[name] += 1

    def hold(self, storage, index):
        """Charges a device for a storage, for as long as that lives."""
        key, size = id(storage), storage.nbytes()
        self.second_device_used |= index == 1
        with self._lock:
            if key in self._storages:
                return
            if self.allocated[index] + size > self.capacity:
                raise torch.OutOfMemoryError(
                    f"sim out of memory. Tried to allocate {size} bytes on sim:{index}, which holds "
                    f"{self.allocated[index]} of {self.capacity}."
                )
            self._storages.add(key)
            self.allocated[index] += size
            self.peak[index] = max(self.peak[index], self.allocated[index])
        weakref.finalize(storage, self._release, key, index, size).atexit = False
        for counts, before in self._counting:
            counts.peak_bytes = max(counts.peak_bytes, sum(self.allocated) - before)

    def _release(self, key, index, size):
        with self._lock:
            self._storages.remove(key)
            self.allocated[index] -= size


MACHINE = Machine()


def index_of(device):
    return device if isinstance(device, int) else torch.device(device or "sim").index or 0


class DeviceModule:
    """What `torch.sim` and `torch.get_device_module("sim")` are."""

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return DEVICES

    def current_device(self):
        return 0

    def device(self, device):
        return nullcontext()

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        MACHINE.waited("synchronize")
        MACHINE.require_sound()

    def empty_cache(self):
        MACHINE.require_sound()

    def memory_allocated(self, device=None):
        return MACHINE.allocated[index_of(device)]

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device=None):
        return MACHINE.peak[index_of(device)]

    def reset_peak_memory_stats(self, device=None):
        MACHINE.peak[index_of(device)] = self.memory_allocated(device)

    def mem_get_info(self, device=None):
        return max(MACHINE.capacity - self.memory_allocated(device), 0), MACHINE.capacity

    def manual_seed_all(self, seed):
        """The CPU's generator serves the devices too, and torch has seeded it already."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)
