"""Refuses the files of a table whose log says which of them count. Some hold rows that were deleted or replaced."""

import posixpath

from pyarrow.fs import FileSelector, FileSystem, FileType

from gradmill.data.files import DataFile, format_of
from gradmill.errors import Refusal

_LOGS = {
    "_delta_log": "a Delta Lake table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
    "metadata": "an Iceberg table",
}


def refuse_logged_tables(files: list[DataFile]) -> None:
    tables = [file for file in files if format_of(file.name) != "images"]
    for folder in sorted({root for parent in {file.parent for file in tables} for root in _possible_roots(parent)}):
        if kind := _log_in(tables[0].filesystem, folder):
            raise Refusal(
                f"{folder} is {kind}. Only its log says which of its files hold the current rows, so gradmill does "
                "not read them as loose files. Write the table to a plain Parquet folder, as with Spark's "
                "`.write.parquet(...)`, or load it with its own library in data.build and return a DataFrame."
            )


def _possible_roots(folder: str) -> list[str]:
    """Where the log would be. Between it and the files lie partitions, `data`, or Delta's two random characters."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    name = posixpath.basename(folder)
    is_inner = name in ("data", "metadata") or len(name) == 2
    return [folder, posixpath.dirname(folder)] if is_inner and posixpath.dirname(folder) else [folder]


def _log_in(filesystem: FileSystem, folder: str) -> str | None:
    try:
        infos = filesystem.get_file_info([posixpath.join(folder, name) for name in _LOGS])
    except OSError as error:
        if "ACCESS_DENIED" in str(error) or isinstance(error, PermissionError):  # a reader may see its own prefix alone
            return None
        raise
    for (name, kind), info in zip(_LOGS.items(), infos):
        if info.type != FileType.Directory:
            continue
        if name != "metadata":
            return kind
        if any(".metadata.json" in entry.base_name for entry in filesystem.get_file_info(FileSelector(info.path))):
            return kind
    return None
