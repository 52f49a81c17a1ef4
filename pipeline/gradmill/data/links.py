"""The files that rows point to, such as images. They are part of the data."""

import hashlib
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any
from urllib.parse import unquote

from pyarrow.fs import FileSystem, LocalFileSystem, PyFileSystem

from gradmill import uris
from gradmill.data import stores
from gradmill.data.files import DataFile, without_options
from gradmill.errors import is_outage

_FILE_NAME = re.compile(r"[^\0\n]{1,1000}\.[A-Za-z]\w{0,10}")
_LONGEST_PART = 255
_REQUESTS = 16  # at a time, to a remote store


class Finder:
    """A relative path starts beside its table, else in the working directory. Each bucket gets one client."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], tuple[FileSystem, str]] = {}
        self._connecting = threading.Lock()

    def find(self, path: str, table: DataFile | None) -> DataFile | None:
        for filesystem, place in self._candidates(path.strip(), table):
            try:
                return DataFile(filesystem, *posixpath.split(place)).inspected()
            except FileNotFoundError as error:
                if is_outage(error):  # fsspec reports any failed request as a missing file
                    raise
        return None

    def _candidates(self, path: str, table: DataFile | None) -> Iterator[tuple[FileSystem, str]]:
        if uris.is_uri(path):
            with self._connecting:
                resolved = self._resolved(path)
            yield resolved
            return
        if "\0" in path or any(len(part.encode(errors="replace")) > _LONGEST_PART for part in re.split(r"[/\\]", path)):
            return
        if table is not None and not path.startswith(("/", "~")):
            place = posixpath.join(table.parent, path.replace("\\", "/"))
            yield table.filesystem, place if stores.is_web(place) else posixpath.normpath(place)
        yield LocalFileSystem(), uris.absolute(path)

    def _resolved(self, uri: str) -> tuple[FileSystem, str]:
        address = without_options(uri)
        scheme, _, rest = uris.redact(address).partition("://")
        key = rest.partition("/")[2]
        bucket, inner = (address.removesuffix(key), uri[len(address) :]), unquote(key)
        if bucket not in self._buckets:
            filesystem, path = stores.resolve(uri)
            if scheme == "file" or isinstance(filesystem, PyFileSystem) or not path.endswith(inner):
                return filesystem, path  # fsspec keeps its own clients
            self._buckets[bucket] = filesystem, path.removesuffix(inner)
        filesystem, start = self._buckets[bucket]
        return filesystem, start + inner


def path_in(cell: Any) -> str | None:
    """The path that a cell holds. Hugging Face datasets store an image as its bytes or as its path."""
    if isinstance(cell, Mapping):
        cell = None if cell.get("bytes") else cell.get("path")
    return cell if isinstance(cell, str) and cell.strip() else None


def names_files(cells: Iterable[Any], finder: Finder, table: DataFile | None) -> bool:
    """Whether a column's first cells name files that exist. URIs do not count: no request is made on a guess."""
    paths = filter(None, map(path_in, cells))
    plausible = (path for path in paths if _FILE_NAME.fullmatch(path.strip()) and not uris.is_uri(path))
    return any(finder.find(path, table) for path in plausible)


class LinkedFiles:
    """All the files that a table's rows name, to be fingerprinted as if they were one."""

    def __init__(self, paths: Callable[[], Iterable[str]], finder: Finder, table: DataFile | None) -> None:
        self._paths, self._finder, self._table = paths, finder, table
        self.size = self.count = 0
        self.is_local = table is None or table.is_local
        versions, all_have_one = hashlib.sha256(), True
        for file in self._each(lambda file: file):
            versions.update(str(file and (file.size, file.changed)).encode())
            if file is not None:
                self.size, self.count = self.size + file.size, self.count + 1
                self.is_local, all_have_one = self.is_local and file.is_local, all_have_one and bool(file.changed)
        self.changed = int.from_bytes(versions.digest()[:7]) if all_have_one else 0

    def digest(self) -> str:
        digest = hashlib.sha256()
        for each in self._each(lambda file: file and file.digest()):
            digest.update(str(each).encode())
        return digest.hexdigest()[:20]

    def _each(self, look: Callable[[DataFile | None], Any]) -> Iterator[Any]:
        def found(path: str) -> Any:
            try:
                return look(self._finder.find(path, self._table))
            except ValueError:  # a URI that cannot be opened, whose row gets a status
                return None

        paths = iter(self._paths())
        with ThreadPoolExecutor(_REQUESTS) as pool:
            while some := list(islice(paths, 1024)):
                is_remote = not self.is_local or uris.is_uri(some[0])
                yield from pool.map(found, some) if is_remote else map(found, some)
