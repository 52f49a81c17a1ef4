"""The errors that users are meant to read. Each message names the cause and the cure."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "_alloc_failed",
    "allocation_failed",  # cuDNN
    "unable to find an engine",  # cuDNN, when no algorithm has room for its workspace
    "could not create a primitive",  # how oneDNN reports a failed allocation
    "could not execute a primitive",
    "could not create a memory",
)


class GradmillError(Exception):
    """Shown as a few lines with no traceback; `exit_code` is what the command returns."""

    exit_code = 1


class Refusal(GradmillError, ValueError):
    """The config, the input or the model cannot give exact results as it is."""

    exit_code = 2


class RunFailed(GradmillError, RuntimeError):
    """Work stopped part-way. What is stored is intact, and the same command resumes."""


class RunLocked(GradmillError, RuntimeError):
    """Another run holds the output folder."""

    exit_code = 75


class AuditFailed(RunFailed):
    """A sample's gradient differs from that of plain autograd by more than rounding."""


class SampleTooLarge(RunFailed):
    """One sample, `row` of its batch, does not fit in memory alone."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def is_out_of_memory(error: BaseException) -> bool:
    """Most allocators raise a plain RuntimeError, so only its text tells."""
    torch = sys.modules.get("torch")
    if isinstance(error, MemoryError) or (torch and isinstance(error, torch.OutOfMemoryError)):
        return True
    return isinstance(error, RuntimeError | OSError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)


def is_resource_error(error: BaseException) -> bool:
    """Whether the machine or the network failed rather than the sample, so that trying again may work."""
    return is_out_of_memory(error) or isinstance(error, ConnectionError | TimeoutError)


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return (", ".join(names[:most]) or "none") + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggest(name: str, valid: Iterable[str], most: int = 5) -> str:
    """A sentence with the valid names nearest to a mistyped one."""
    names = list(valid)
    if close := get_close_matches(name, names, n=most, cutoff=0.6):
        return f"Did you mean {', '.join(close)}?"
    return f"Valid names: {listed(names, 2 * most)}."
