"""One input file: where it is, and what its name says of its format."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from gradmill.errors import suggest

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".lz4": "lz4", ".zip": "zip"}
_FORMATS = {
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
    ".csv": "csv",
    ".npy": "npy",
    ".npz": "npz",
}
_URL_OPTIONS = re.compile(r"\?[\w.-]+=.*$")


@dataclass(slots=True)
class DataFile:
    filesystem: FileSystem
    folder: str
    name: str
    size: int = 0
    changed: int = 0  # the time of change in nanoseconds, or a number for the store's version; 0 if it has neither

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.name)

    @property
    def parent(self) -> str:
        return posixpath.dirname(without_options(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.filesystem.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def beside(self, name: str) -> "DataFile":
        return DataFile(self.filesystem, self.parent, name).inspected()

    def inspected(self) -> "DataFile":
        info = self.filesystem.get_file_info(self.path)
        if info.type != FileType.File:
            raise FileNotFoundError(f"{self.path} does not exist")
        return DataFile(self.filesystem, self.folder, self.name, info.size, info.mtime_ns or 0)

    def version(self) -> tuple[int, ...]:
        """Differs after any write. A program can put back a local file's time of change, but not its `ctime`."""
        if self.is_local:
            stat = os.stat(self.path)
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        now = self.inspected()
        return now.size, now.changed

    def digest(self) -> str:
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.hexdigest()[:20]

    def _chunks(self) -> Iterator[bytes]:
        with self.open() as stream:
            while chunk := stream.read(min(self.size + 1, 2**22) if self.size else 2**22):
                yield chunk


def without_options(name: str) -> str:
    """`t.csv` for a URL's `t.csv?download=true`."""
    return _URL_OPTIONS.sub("", name)


def format_of(name: str, declared: str | None = None) -> str | None:
    stem, suffix = posixpath.splitext(without_options(name).lower())
    return declared or _FORMATS.get(posixpath.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix)


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(posixpath.splitext(without_options(name).lower())[1])


def nearest_files(filesystem: FileSystem, path: str) -> str:
    """A sentence with the names nearest to that of a file that is not there."""
    folder, name = posixpath.split(path)
    near = filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
    return suggest(name, sorted(info.base_name for info in near)) if near else ""
