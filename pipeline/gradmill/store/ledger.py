"""Keeps a run's manifest true to its folder.

A part that exists is finished, and its footer says whose it is. So the manifest may lag behind the parts without any
being lost, and saving it can be held to a small share of the driver's time however many parts there are.
"""

import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pyarrow import fs

from gradmill.errors import GradmillError, Outage, Refusal, listed
from gradmill.store.folder import Folder
from gradmill.store.lock import Lock
from gradmill.store.manifest import MANIFEST, SUCCESS, Manifest, now
from gradmill.store.mean import MEANS, mean_name
from gradmill.store.parts import Part, position_of, read_note
from gradmill.uris import redact

log = logging.getLogger(__name__)
_SAVE_SECONDS = 2.0
_SAVE_SHARE = 0.02
_INCIDENTS_KEPT = 20


@dataclass
class OtherFiles:
    """The files of a folder that are not finished parts of its run."""

    own: list[str] = field(default_factory=list)  # parts that gradmill wrote, of another run
    foreign: list[str] = field(default_factory=list)  # what readers would trip over, and gradmill did not write

    @classmethod
    def of(cls, folder: Folder, entries: Mapping[str, fs.FileInfo], manifest: Manifest | None) -> "OtherFiles":
        others = cls()
        for name in sorted(entries):
            if name.startswith(("_", ".")) or (manifest and (name in manifest.parts or name in manifest.pending)):
                continue
            ours = entries[name].is_file and position_of(name) is not None and read_note(folder, name) is not None
            (others.own if ours else others.foreign).append(name)
        return others

    def check_foreign(self, folder: Folder, is_run: bool) -> None:
        """Refuses a folder that belongs to something else, or in which a part would replace someone's file."""
        if not self.foreign:
            return
        if not (is_run or self.own) or any(position_of(name) for name in self.foreign):
            raise Refusal(
                f"{folder} holds files that gradmill did not write ({listed(self.foreign)}), and overwrite never "
                "deletes those. Give an empty or a new folder as the output."
            )
        log.warning(
            "%s also holds %s. Readers of the whole folder skip only names that start with _ or a dot.",
            folder,
            listed(self.foreign),
        )


class Ledger:
    """The only writer of a manifest, under the folder's lock."""

    def __init__(self, folder: Folder, manifest: Manifest, lock: Lock) -> None:
        self.folder, self.manifest, self._lock = folder, manifest, lock
        self._next_save = 0.0

    def begin(self, obsolete: Iterable[str]) -> None:
        """Marks the run unfinished and deletes parts, before any row that replaces theirs can appear."""
        self.folder.delete(SUCCESS)
        for name in obsolete:
            self.folder.delete(name)
            self.folder.delete(mean_name(name))
        self.folder.delete_drafts()
        self.folder.delete_drafts(MEANS)
        self.manifest.finished, self.manifest.mean_gradient_norm = False, None
        self.save()

    def add(self, part: Part) -> None:
        self._lock.check()
        part.shard = self.manifest.pending.pop(part.name, None)
        self.manifest.parts[part.name] = part
        self.save_if_due()

    def note(self, kind: str, message: str) -> None:
        self.manifest.incidents.append({"time": now(), "kind": kind, "message": redact(message)[:2000]})
        del self.manifest.incidents[:-_INCIDENTS_KEPT]

    def save_if_due(self) -> None:
        if time.monotonic() >= self._next_save:
            try:
                self.save()
            except Outage as error:
                log.warning("%s The parts are safe, and the manifest will be saved later.", error)

    def save(self) -> None:
        self._lock.check()
        started = time.monotonic()
        self.manifest.updated = now()
        try:
            self.folder.write(MANIFEST, self.manifest.to_json())
        finally:
            ended = time.monotonic()
            self._next_save = ended + max(_SAVE_SECONDS, (ended - started) / _SAVE_SHARE)

    def stop(self, reason: str) -> None:
        self.note("stopped", reason)
        try:
            self.save()
        except GradmillError as error:  # the parts speak for themselves, and the first error matters more
            log.debug("The manifest could not be saved: %s", error)

    def finish(self) -> None:
        self.folder.delete_drafts()
        self.manifest.finished = True
        self.save()
        self.folder.write(SUCCESS, b"")
