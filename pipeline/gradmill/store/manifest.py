"""What a run is, so that it can be resumed, checked and compared. docs/format.md describes the file."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Self

from pyarrow import fs

from gradmill import __version__
from gradmill.errors import Refusal
from gradmill.spec import Form, form_named
from gradmill.store.folder import Folder
from gradmill.store.parts import Part, position_of, recover

FORMAT = "gradmill-run"
SCORES_FORMAT = "gradmill-scores"
FORMAT_VERSION = 1
MANIFEST = "_manifest.json"
SUCCESS = "_SUCCESS"
_MODEL_FINGERPRINTS = {"weights", "model code", "processor", "reference model"}


class DamagedManifest(Refusal):
    """The file is not JSON, or lacks what every manifest has."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Parameter:
    """A selected parameter. In a full gradient it is `row[offset : offset + size]`, row-major."""

    name: str
    shape: tuple[int, ...]
    offset: int
    size: int
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, entry: Any) -> Self:
        """From an entry of an engine's layout."""
        return cls(entry.name, tuple(entry.shape), entry.offset, entry.size, tuple(entry.aliases))


@dataclass
class Manifest:
    kind: str  # extraction | recording
    form: str
    width: int  # of the gradient column; 0 for norms
    dtype: str
    layout: list[Parameter]
    sketch: dict[str, int] | None = None  # dim, seed, version
    extra: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    schema: str = ""  # of every part: Arrow's IPC form, in base64
    config: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the config's keys that decide the values
    fingerprints: dict[str, str] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # settled from the data: classes, categories, the id's type
    gradmill_version: str = __version__
    created: str = field(default_factory=now)
    updated: str = ""
    finished: bool = False
    mean_gradient_norm: float | None = None
    slow_parameters: dict[str, str] = field(default_factory=dict)
    unused_parameters: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # about the model, for whoever reads the results
    responses: dict[str, list[float]] = field(default_factory=dict)  # a built model's outputs on made-up inputs
    device_faults: dict[str, list[Any]] = field(default_factory=dict)  # the search for a sample that stopped the run
    retries: int = 0
    out_of_memory_events: int = 0
    seconds: dict[str, float] = field(default_factory=lambda: {"read": 0.0, "compute": 0.0, "write": 0.0})
    incidents: list[dict[str, str]] = field(default_factory=list)  # the latest retries and failures
    parts: dict[str, Part] = field(default_factory=dict)
    pending: dict[str, Any] = field(default_factory=dict)  # the name of each part still to come -> its shard

    @property
    def row_form(self) -> Form:
        return form_named(self.form)

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts.values())

    @property
    def size(self) -> int:
        """Of all the parts, in bytes."""
        return sum(part.bytes for part in self.parts.values())

    @property
    def statuses(self) -> dict[str, int]:
        counts: Counter[str] = Counter()
        for part in self.parts.values():
            counts.update(part.statuses)
        return dict(sorted(counts.items()))

    @property
    def failures(self) -> int:
        return sum(part.rows - part.ok for part in self.parts.values())

    @property
    def truncated(self) -> int:
        return sum(part.truncated for part in self.parts.values())

    @property
    def identity(self) -> str:
        """A digest of all that decides a row's values, the rows of input aside."""
        fingerprints = {name: value for name, value in self.fingerprints.items() if name != "data"}
        layout = [(entry.name, entry.shape) for entry in self.layout]
        output = [self.kind, self.form, self.dtype, self.sketch, self.extra]
        return digest([output, self.settings, fingerprints, layout, self.facts.get("classes")])

    def other_fingerprints(self, other: Self) -> list[str]:
        """Which of the model's fingerprints differ between two runs, of those that both have."""
        shared = self.fingerprints.keys() & other.fingerprints.keys() & _MODEL_FINGERPRINTS
        values = [manifest.fingerprints.get("weight values") for manifest in (self, other)]
        if values[0] is not None and values[0] == values[1]:  # the same weights under other names
            shared.discard("weights")
        return sorted(kind for kind in shared if self.fingerprints[kind] != other.fingerprints[kind])

    def catch_up(self, folder: Folder, entries: Mapping[str, fs.FileInfo]) -> None:
        """Takes in the parts that were finished since the manifest was last saved."""
        identity = self.identity
        for name in sorted(entries.keys() - self.parts.keys()):
            if not entries[name].is_file or position_of(name) is None:
                continue
            if part := recover(folder, name, part_key(identity, self.pending.get(name))):
                part.shard = self.pending.pop(name, None)
                self.parts[name] = part

    def damaged(self, entries: Mapping[str, fs.FileInfo]) -> dict[str, str]:
        """The parts that a listing of the folder shows to be gone or cut, with what is wrong."""
        return {
            name: f"has {entries[name].size:,} bytes, not {part.bytes:,}" if name in entries else "is missing"
            for name, part in self.parts.items()
            if name not in entries or entries[name].size != part.bytes
        }

    def to_json(self) -> bytes:
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "rows": self.rows, "statuses": self.statuses}
        head |= {"failures": self.failures, "truncated": self.truncated}
        head |= {item.name: getattr(self, item.name) for item in fields(self) if item.name not in _LISTED}
        names = [item.name for item in fields(Part)]
        listed = {
            "layout": [vars(entry) for entry in self.layout],
            "parts": [{name: getattr(self.parts[key], name) for name in names} for key in sorted(self.parts)],
            "pending": [{"name": name, "shard": shard} for name, shard in sorted(self.pending.items())],
        }
        # One entry a line: readable, and several times quicker than indenting them.
        text = json.dumps(head, indent=2, default=str)[:-2]
        for key, entries in listed.items():
            lines = ",".join(f"\n    {json.dumps(entry)}" for entry in entries)
            text += f',\n  "{key}": [{lines}\n  ]'
        return (text + "\n}\n").encode()

    @classmethod
    def from_json(cls, content: bytes, folder: Folder) -> Self:
        try:
            stored = json.loads(content)
            if (kind := stored.get("format") if isinstance(stored, dict) else None) != FORMAT:
                what = "scores" if kind == SCORES_FORMAT else f"another program's {MANIFEST}"
                raise Refusal(f"{folder} holds {what}, and is not a run of gradients. Give another path.")
            if stored["format_version"] > FORMAT_VERSION:
                raise Refusal(
                    f"{folder} is in format {stored['format_version']}, and this release of gradmill reads up to "
                    f"format {FORMAT_VERSION}. Upgrade gradmill."
                )
            known = _known_fields(cls, stored)
            known["layout"] = [
                Parameter(entry["name"], tuple(entry["shape"]), entry["offset"], entry["size"], tuple(entry["aliases"]))
                for entry in stored["layout"]
            ]
            known["parts"] = {entry["name"]: Part(**_known_fields(Part, entry)) for entry in stored["parts"]}
            known["pending"] = {entry["name"]: entry["shard"] for entry in stored["pending"]}
            return cls(**known)
        except Refusal:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedManifest(
                f"{MANIFEST} in {folder} is damaged ({type(error).__name__}: {error}). Restore it, or delete it and "
                "run the same extraction again: parts that match are kept."
            ) from None

    @classmethod
    def load(cls, folder: Folder) -> Self | None:
        content = folder.read(MANIFEST)
        return None if content is None else cls.from_json(content, folder)


_LISTED = ("layout", "parts", "pending")


def _known_fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add keys within a format version."""
    return {name: stored[name] for name in kind.__dataclass_fields__ if name in stored}  # type: ignore[attr-defined]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def part_key(identity: str, shard: Any) -> str:
    """Ties a part to its run and its input, so that a part left by another run is never taken for it."""
    return digest([identity, shard])
