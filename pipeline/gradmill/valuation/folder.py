"""A folder of scores: its tables, its manifest, and the intermediate results that let scoring resume."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.format import read_array, write_array

from gradmill.errors import Refusal, RunFailed
from gradmill.store.folder import Folder
from gradmill.store.manifest import MANIFEST, SCORES_FORMAT, SUCCESS
from gradmill.store.parts import part_name, position_of

FORMAT_VERSION = 1
VALUES, NEIGHBORS, TOTALS = TABLES = ("values", "neighbors", "totals")
REPORT = "report.html"
WORK = "_work"


class ScoresFolder(Folder):
    def load_manifest(self) -> dict[str, Any] | None:
        content = self.read(MANIFEST)
        if content is None:
            return None
        try:
            manifest = json.loads(content)
        except ValueError:
            manifest = None
        if not isinstance(manifest, dict) or manifest.get("format") != SCORES_FORMAT:
            raise Refusal(f"{self} holds something other than scores. Give the scores an output.path of their own.")
        if manifest["format_version"] > FORMAT_VERSION:
            raise Refusal(f"{self} was written by gradmill {manifest['gradmill_version']}. Upgrade gradmill.")
        return manifest

    def save_manifest(self, content: dict[str, Any]) -> None:
        manifest = {"format": SCORES_FORMAT, "format_version": FORMAT_VERSION, **content}
        self.write(MANIFEST, json.dumps(manifest, indent=2, default=str).encode() + b"\n")

    def write_table(self, table: str, index: int, rows: pa.Table) -> None:
        sink = io.BytesIO()
        pq.write_table(rows, sink)
        self.write(table_part(table, index), sink.getvalue())

    def read_table(self, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """One part at a time, in order."""
        for name in self._parts(table):
            with self._reading(name) as file:
                part = pq.ParquetFile(file).read(columns)
            yield part

    def write_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        """Their names, then each in turn, so that a large one is never copied."""
        with self.create(f"{WORK}/{name}") as sink:
            for array in (list(arrays), *arrays.values()):
                write_array(sink, np.asarray(array), allow_pickle=False)

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        with self._reading(f"{WORK}/{name}") as file:
            return {key: read_array(file) for key in read_array(file).tolist()}

    def results(self) -> dict[str, int]:
        """The size of each file that scoring makes for its users, by name."""
        sizes = {name: info.size for table in TABLES for name, info in self._parts(table).items()}
        return sizes | {name: info.size for name, info in self.entries().items() if name == REPORT}

    def clear(self) -> None:
        """Deletes what scoring wrote, but for the manifest, which marks the folder as one of scores."""
        self.delete(SUCCESS)
        for name in self.results():
            self.delete(name)
        self.clear_work()

    def clear_work(self) -> None:
        """Deletes the intermediate results, half-written files, and the subfolders that this leaves empty."""
        for name in self.entries(WORK):
            self.delete(f"{WORK}/{name}")
        self.delete_drafts()
        for subfolder in (WORK, *TABLES):
            self.delete_drafts(subfolder)
            if not self.entries(subfolder):
                with suppress(OSError):
                    self.filesystem.delete_dir(self.path_of(subfolder))

    @contextmanager
    def _reading(self, name: str) -> Iterator[pa.NativeFile]:
        try:
            with self.open(name) as file:
                yield file
        except (ValueError, EOFError) as error:
            self.delete(name)
            raise RunFailed(f"{name} in {self} was damaged ({error}). Scoring again makes it anew.") from None
        except OSError as error:
            raise self.explain("read", error) from None

    def _parts(self, table: str) -> dict[str, Any]:
        return {f"{table}/{name}": info for name, info in sorted(self.entries(table).items()) if position_of(name)}


def table_part(table: str, index: int) -> str:
    return f"{table}/{part_name((index,))}"
