"""The errors that users are meant to read. Each message names the cause and the cure."""

from collections.abc import Iterable
from difflib import get_close_matches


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


def listed(names: Iterable[str], most: int = 5) -> str:
    names = list(names)
    return (", ".join(names[:most]) or "none") + (f" and {len(names) - most:,} more" if len(names) > most else "")


def suggest(name: str, valid: Iterable[str], most: int = 5) -> str:
    """A sentence with the valid names nearest to a mistyped one."""
    names = list(valid)
    if close := get_close_matches(name, names, n=most, cutoff=0.6):
        return f"Did you mean {', '.join(close)}?"
    return f"Valid names: {listed(names, 2 * most)}."
