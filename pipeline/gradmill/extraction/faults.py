"""Finds the sample behind a fault on a device.

Such a fault, like CUDA's assert on a bad index, spoils the process and does not say which sample caused it. So the
samples that were on the device become suspects, and a new worker runs each suspect alone. One that faults then too is
the culprit, and gets the status `error`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from gradmill.data.rows import InputRows
from gradmill.errors import DeviceFault, is_out_of_memory
from gradmill.status import Status
from gradmill.targets import explain


@dataclass
class DeviceFaults:
    suspects: set[Any] = field(default_factory=set)  # sample ids
    culprits: dict[Any, str] = field(default_factory=dict)  # each one's error, by its id

    def learn(self, fault: DeviceFault) -> bool:
        """Whether the fault narrows the search, so that another attempt will get further."""
        if new := set(fault.ids) - self.suspects:
            self.suspects |= new
            return True
        if len(fault.ids) == 1 and fault.ids[0] not in self.culprits:
            self.culprits[fault.ids[0]] = f"it caused a fault on the device: {fault.cause}"
            return True
        return False

    def cut(self, window: InputRows) -> list[range]:
        """The window's rows in order, with each suspect alone. The culprits get their status."""
        spans, start = [], 0
        for row, sample in enumerate(window.ids.to_pylist() if self.suspects else []):
            if sample in self.culprits:
                window.reject(row, Status.ERROR, self.culprits[sample])
            elif sample in self.suspects:
                spans += [range(start, row), range(row, row + 1)]
                start = row + 1
        return [span for span in (*spans, range(start, len(window))) if span]

    def to_json(self) -> dict[str, list[Any]]:
        return {"suspects": sorted(self.suspects), "culprits": list(self.culprits.items())}

    @classmethod
    def from_json(cls, stored: dict[str, list[Any]]) -> Self:
        return cls(set(stored.get("suspects", ())), dict(stored.get("culprits", ())))


@contextmanager
def suspecting(window: InputRows, rows: list[int], devices: list[str]) -> Iterator[None]:
    """Turns an error that has spoiled a device into a DeviceFault that names these rows."""
    try:
        yield
    except DeviceFault:
        raise
    except Exception as error:
        if not is_device_fault(error, devices):
            raise
        raise DeviceFault(explain(error), window.ids.take(rows).to_pylist()) from None


def is_device_fault(error: Exception, devices: list[str]) -> bool:
    """A fault can surface as any library's error, so the devices are asked whether they still work."""
    try:
        for device in set(devices) - {"cpu"}:
            torch.zeros(1, device=device).item()
    except RuntimeError as answer:
        error = answer
    return isinstance(error, torch.AcceleratorError) and not is_out_of_memory(error)
