"""Finds the files that `data.path` names, and tells whether they have changed."""

import glob
import hashlib
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from gradmill import uris
from gradmill.data.config import FORMATS
from gradmill.errors import Refusal, suggest

log = logging.getLogger(__name__)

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
# Bytes that a run may read to fingerprint files by content. Beyond that, size and time of change stand for it.
_LOCAL_BUDGET, _REMOTE_BUDGET = 2**30, 2**28
_LOCAL_OPEN_COST, _REMOTE_OPEN_COST = 2**14, 2**20


@dataclass(slots=True)
class DataFile:
    filesystem: FileSystem
    folder: str
    name: str
    size: int = 0
    changed: int = 0  # nanoseconds

    @property
    def path(self) -> str:
        return posixpath.join(self.folder, self.name)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def beside(self, name: str) -> "DataFile":
        return DataFile(self.filesystem, posixpath.dirname(self.path), name).inspected()

    def inspected(self) -> "DataFile":
        info = self.filesystem.get_file_info(self.path)
        if info.type != FileType.File:
            raise FileNotFoundError(f"{self.path} does not exist")
        return DataFile(self.filesystem, self.folder, self.name, info.size, info.mtime_ns or 0)

    def digest(self) -> str:
        digest = hashlib.sha256()
        with self.open() as stream:
            while chunk := stream.read(2**22):
                digest.update(chunk)
        return digest.hexdigest()[:20]

    def matches(self, fingerprint: str) -> bool:
        """Whether a worker sees the planned file. Its node may hold a copy with another time of change."""
        size, changed, digest = fingerprint.partition("+")[0].split(":")
        return self.size == int(size) and (self.changed == int(changed) or not digest or self.digest() == digest)


@dataclass
class Listing:
    files: list[DataFile]
    single: bool  # `data.path` names one file
    images: bool


def format_of(name: str, declared: str | None = None) -> str | None:
    stem, suffix = posixpath.splitext(name.lower())
    return declared or _FORMATS.get(posixpath.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix)


def compression_of(name: str) -> str | None:
    return _COMPRESSIONS.get(posixpath.splitext(name.lower())[1])


def locate_folder(location: str) -> tuple[FileSystem, str, list[str]]:
    """The folder that files are named from, and what is left of the path: a file's name or a pattern's parts."""
    filesystem, path = uris.resolve(location)
    parts = path.split("/")
    literal = filesystem.get_file_info(path).type
    if literal == FileType.Directory:
        return filesystem, path, []
    wild = [index for index, part in enumerate(parts) if glob.has_magic(part)] if literal != FileType.File else []
    cut = wild[0] if wild else len(parts) - 1
    return filesystem, "/".join(parts[:cut]) or "/", parts[cut:]


def list_files(location: str, declared: str | None) -> Listing:
    shown = uris.redact(location)
    try:
        filesystem, folder, rest = locate_folder(location)
        if len(rest) == 1 and filesystem.get_file_info(posixpath.join(folder, rest[0])).type == FileType.File:
            files, single = [DataFile(filesystem, folder, rest[0]).inspected()], True
        else:
            files, single = _walk(filesystem, folder, rest, shown), False
    except OSError as error:
        raise Refusal(uris.redact(f"Cannot read data.path {shown}: {error}")) from None
    usable = files if single else _data_among(files, declared, shown)
    if not usable or format_of(usable[0].name, declared) is None:
        if not files:
            raise Refusal(f"The dataset is empty: data.path {shown} holds no file.")
        raise Refusal(f"Cannot tell the format of {files[0].path}. Set data.format to one of {', '.join(FORMATS)}.")
    return Listing(usable, single, format_of(usable[0].name, declared) == "images")


def nearest_files(filesystem: FileSystem, path: str) -> str:
    """A sentence with the names nearest to that of a file that is not there."""
    folder, name = posixpath.split(path)
    near = filesystem.get_file_info(FileSelector(folder, allow_not_found=True))
    return suggest(name, sorted(info.base_name for info in near)) if near else ""


def fingerprints(files: list[DataFile], known: Mapping[str, str]) -> dict[str, str]:
    """`size:time:digest` of each file. One that was only touched or copied keeps its known fingerprint."""
    local = bool(files) and isinstance(files[0].filesystem, LocalFileSystem)
    budget, open_cost = (_LOCAL_BUDGET, _LOCAL_OPEN_COST) if local else (_REMOTE_BUDGET, _REMOTE_OPEN_COST)
    found = {}
    for file in files:
        size, changed, old_digest = known.get(file.name, "::").split(":")
        same_size, same_time = size == str(file.size), changed == str(file.changed)
        affordable = file.size + open_cost <= budget
        budget -= (file.size + open_cost) * affordable
        digest = file.digest() if affordable or (old_digest and same_size and not same_time) else ""
        unchanged = same_size and (digest == old_digest if digest and old_digest else same_time)
        found[file.name] = known[file.name] if unchanged else f"{file.size}:{file.changed}:{digest}"
    return found


def _walk(filesystem: FileSystem, folder: str, pattern: list[str], shown: str) -> list[DataFile]:
    if pattern and not any(glob.has_magic(part) for part in pattern):
        hint = nearest_files(filesystem, posixpath.join(folder, pattern[0]))
        raise Refusal(f"data.path {shown} does not exist. {hint}".strip())
    files, runs = [], []
    for info in _entries(filesystem, folder, pattern):
        name = info.path.removeprefix(folder).lstrip("/")
        if info.base_name == "_manifest.json" and "/" in name:
            runs.append(name.removesuffix(info.base_name))
        if not any(part.startswith((".", "_")) for part in name.split("/")) and _fits(name.split("/"), pattern):
            files.append(DataFile(filesystem, folder, name, info.size, info.mtime_ns or 0))
    outputs = tuple(runs)
    return sorted((file for file in files if not file.name.startswith(outputs)), key=lambda file: _natural(file.name))


def _entries(filesystem: FileSystem, folder: str, pattern: list[str]) -> list[Any]:
    """Files beneath the folder, without descending into folders that the pattern rules out."""
    whole = not pattern or pattern[0] == "**"
    infos = filesystem.get_file_info(FileSelector(folder, allow_not_found=True, recursive=whole))
    files = [info for info in infos if info.type == FileType.File]
    for info in [] if whole else infos:
        if info.type == FileType.Directory and fnmatchcase(info.base_name, pattern[0]):
            files += _entries(filesystem, info.path, pattern[1:])
    return files


def _fits(parts: list[str], pattern: list[str]) -> bool:
    """A pattern that matches a folder takes all beneath it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or _fits(parts[1:], pattern)
    return fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _natural(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits.group().zfill(20), name), name


def _data_among(files: list[DataFile], declared: str | None, shown: str) -> list[DataFile]:
    """The files of a folder that are its data, not its notes."""
    if any(file.name == "dataset_dict.json" for file in files):
        splits = sorted({file.name.partition("/")[0] for file in files if "/" in file.name})
        raise Refusal(f"{shown} holds several splits. Set data.path to the folder of one: {', '.join(splits)}.")
    if {"state.json", "dataset_info.json"} <= {file.name for file in files}:
        return [file for file in files if re.fullmatch(r"(data-.*|dataset)\.arrow", file.name)]
    files = [file for file in files if not re.search(r"(?i)(^|/)(readme|licen[cs]e)(\.\w+)?$", file.name)]
    counts = Counter(format_of(file.name) for file in files)
    if declared:
        data = [file for file in files if format_of(file.name) == declared] or files
    elif counts["images"] > counts.total() - counts["images"] - counts[None]:
        data = [file for file in files if format_of(file.name) == "images"]
    else:
        tables = [file for file in files if format_of(file.name) not in (None, "images")]
        data = [file for file in tables if not file.name.lower().endswith((".txt", ".json"))] or tables
    if data and len(data) < len(files):
        taken = {file.name for file in data}
        left = [file.name for file in files if file.name not in taken]
        log.warning("%d of the files in %s are not read as data, such as %s.", len(left), shown, left[0])
    return data
