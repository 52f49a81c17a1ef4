"""Tells whether files have changed, between runs and during one.

A file's fingerprint is `size:time:digest`. Those of the arrays that are a table's columns follow it, after `+`.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from gradmill.data.files import DataFile
from gradmill.errors import RunFailed, is_outage

# Bytes that a run may read to fingerprint files by content. Beyond that, size and time of change stand for it.
_LOCAL_BUDGET, _REMOTE_BUDGET = 2**30, 2**28
_LOCAL_OPEN_COST, _REMOTE_OPEN_COST = 2**14, 2**20

LINKS = "|"  # in a table's fingerprint, starts the part for the files that its rows point to


def own_part(fingerprint: str) -> str:
    return fingerprint.partition(LINKS)[0]


class Content(Protocol):
    """A file, or many that are fingerprinted as one."""

    size: int
    changed: int

    @property
    def is_local(self) -> bool: ...

    def digest(self) -> str: ...


class Fingerprinter:
    """Spends one budget on the files that it is given in turn."""

    def __init__(self) -> None:
        self._budgets = {True: _LOCAL_BUDGET, False: _REMOTE_BUDGET}

    def __call__(self, content: Content, known: str | None, file_count: int = 1) -> str:
        """What was only touched or copied keeps its known fingerprint."""
        size, changed, old_digest = (known or "::").split(":")
        same_size, same_time = size == str(content.size), changed == str(content.changed)
        cost = content.size + file_count * (_LOCAL_OPEN_COST if content.is_local else _REMOTE_OPEN_COST)
        affordable = cost <= self._budgets[content.is_local]
        if affordable:
            self._budgets[content.is_local] -= cost
        only_content_tells = not content.changed or (old_digest and same_size and not same_time)
        digest = content.digest() if affordable or only_content_tells else ""
        if digest and old_digest:
            unchanged = same_size and digest == old_digest
        else:
            unchanged = same_size and (same_time or changed == "0")  # release 0.1 knew no version of some stores
        return known if known and unchanged else f"{content.size}:{content.changed}:{digest}"


class Watch:
    """Makes sure that the files which are read are the ones that were planned."""

    def __init__(self) -> None:
        self._verified: dict[tuple[str, str], tuple[int, ...]] = {}  # a path and its fingerprint -> its version then

    def verify(self, file: DataFile, fingerprint: str) -> None:
        """Call it before and after reading. Only the first call reads the file, unless it was touched since."""
        with _still_there(file):
            version = file.version()
            before = self._verified.pop((file.path, fingerprint), None)
            if before not in (None, version) and fingerprint.endswith(":"):
                raise _changed(file)
            if before != version:
                _compare(file.inspected(), fingerprint)
            self._verified[file.path, fingerprint] = version


def planned_content(file: DataFile, fingerprint: str) -> bytes:
    """All of a small file, if it is the one that was planned."""
    digest = fingerprint.split(":")[2]
    with _still_there(file):
        content = file.read()
        if not digest:
            _compare(file.inspected(), fingerprint)
        elif hashlib.sha256(content).hexdigest()[:20] != digest:
            raise _changed(file)
    return content


def _compare(file: DataFile, fingerprint: str) -> None:
    size, changed, digest = fingerprint.split(":")
    tick = 1 if file.is_local else 10**9  # a store may list a file in milliseconds, and describe it in seconds
    same_time = file.changed // tick == int(changed) // tick
    if file.size != int(size):
        raise _changed(file)
    if not digest and not same_time and int(changed):
        raise _changed(file, " A node's own copy of a file this large must keep its time of change, as `cp -p` does.")
    # A store's version is enough, and spares a download.
    if digest and (file.is_local or not same_time or not file.changed) and file.digest() != digest:
        raise _changed(file)


def _changed(file: DataFile, advice: str = "") -> RunFailed:
    return RunFailed(f"{file.name} changed while it was being read. Run again once it is complete.{advice}")


@contextmanager
def _still_there(file: DataFile) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        if is_outage(error):
            raise
        raise RunFailed(f"{file.name} was there when the run began, and is gone.") from None
