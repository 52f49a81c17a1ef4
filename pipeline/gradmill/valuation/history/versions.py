"""The record of a folder's finished versions. It is one file, replaced whole, so a reader never sees half a change."""

import io
import json
from dataclasses import asdict, dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from gradmill import uris
from gradmill.errors import Refusal
from gradmill.store.folder import Folder
from gradmill.store.parts import part_name

RECORD = "_history.json"
VERDICT = "_expectations.json"  # in a folder with no history: the reasons why it failed them
TABLE, VERSIONS = "history", "versions"
_COUNTS = pa.map_(pa.string(), pa.int64())
_SCHEMA = pa.schema(
    {"version": pa.int64(), "date": pa.string(), "checkpoint": pa.string(), "weights": pa.string()}
    | {"rows": pa.int64(), "unscored": pa.int64(), "statuses": _COUNTS, "query_statuses": _COUNTS}
    | {"train_loss": pa.float64(), "query_loss": pa.float64(), "failures": pa.list_(pa.string())}
    | {"kept": pa.bool_(), "ok": pa.bool_(), "path": pa.string()}
)


@dataclass
class Version:
    version: int
    date: str
    checkpoint: str
    weights: str  # their fingerprint
    rows: int
    unscored: int
    statuses: dict[str, int]
    query_statuses: dict[str, int]
    train_loss: float
    query_loss: float | None
    failures: list[str] = field(default_factory=list)  # the expectations that it failed
    kept: bool = True  # False once it is pruned


def folder_name(version: int) -> str:
    return f"{VERSIONS}/{version:05d}"


class History:
    def __init__(self, root: uris.Location) -> None:
        self.root, self.folder = root, Folder(root)
        self.content = self.folder.read(RECORD)
        try:
            self.versions = [Version(**entry) for entry in json.loads(self.content or b"[]")]
        except (ValueError, TypeError) as error:
            raise Refusal(f"{RECORD} in {self.folder} is damaged ({error}). Restore it, or use a new folder.") from None

    @property
    def exists(self) -> bool:
        return self.content is not None

    def path_of(self, version: int) -> str:
        return uris.join(self.root, folder_name(version))

    def newest_sound(self, before: int | None = None) -> Version | None:
        """The newest version that met its expectations."""
        earlier = self.versions if before is None else self.versions[: before - 1]
        return next((version for version in reversed(earlier) if not version.failures), None)

    def current_path(self) -> str:
        """The folder that readers are given: that of the newest sound version, or the root if it has no history."""
        if not self.exists:
            return uris.join(self.root)
        if (version := self.newest_sound()) is None or not version.kept:
            reasons = " ".join(self.versions[-1].failures) if self.versions else "Run `gradmill value` to its end."
            raise Refusal(f"{self.folder} has no finished version that met its expectations. {reasons}")
        return self.path_of(version.version)

    def to_json(self) -> bytes:
        return json.dumps([asdict(version) for version in self.versions], indent=2).encode() + b"\n"

    def save(self) -> None:
        """The table comes first: if the record is then not written, the same command writes both again."""
        if self.versions:
            rows = [asdict(v) | {"ok": not v.failures, "path": folder_name(v.version)} for v in self.versions]
            sink = io.BytesIO()
            pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), sink)
            self.folder.make(TABLE)
            self.folder.delete_drafts(TABLE)
            self.folder.write(f"{TABLE}/{part_name((0,))}", sink.getvalue())
        self.content = self.to_json()
        self.folder.write(RECORD, self.content)
