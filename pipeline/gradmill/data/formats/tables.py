"""What a file format must provide, and the binary formats: Parquet, Arrow and NumPy."""

import zipfile
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import accumulate
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gradmill.data.columns.names import match, named
from gradmill.data.config import DataConfig, Needs
from gradmill.data.files import DataFile
from gradmill.data.rows import Column, InputRows
from gradmill.errors import Refusal

BLOCK_BYTES = 2**22
Entry = tuple[int, int]  # a row at which reading can begin, and the format's own offset for it


class Table(ABC):
    """One file. It holds no open handle, and reads nothing until asked."""

    hint = ""  # what to add when a column is missing

    def __init__(self, file: DataFile, config: DataConfig, needs: Needs, dialect: dict[str, Any] | None = None) -> None:
        self.file, self.config, self.needs, self.dialect = file, config, needs, dialect

    @abstractmethod
    def find_names(self) -> list[str]: ...

    @abstractmethod
    def find_entries(self) -> list[Entry]:
        """Every entry in order, and last the number of rows."""

    @abstractmethod
    def read(self, entry: Entry, columns: dict[str, int]) -> Iterator[InputRows]:
        """From the entry to the end, a few megabytes at a time. `columns` gives each name's position."""

    def spelled_numbers(self) -> list[int]:
        """The positions of the columns that hold numbers as text."""
        return []

    @cached_property
    def names(self) -> list[str]:
        return self.find_names()

    @cached_property
    def entries(self) -> list[Entry]:
        return self.find_entries()

    @property
    def count(self) -> int:
        return self.entries[-1][0]

    def entry(self, row: int) -> Entry:
        return self.entries[bisect_right(self.entries, row, key=lambda entry: entry[0]) - 1]


class ParquetTable(Table):
    def find_names(self) -> list[str]:
        with self.file.open() as handle:
            return list(pq.read_schema(handle).names)

    def find_entries(self) -> list[Entry]:
        with self.file.open() as handle:
            metadata = pq.read_metadata(handle)
        return _numbered([metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)])

    def read(self, entry: Entry, columns: dict[str, int]) -> Iterator[InputRows]:
        names = {name: self.names[position] for name, position in columns.items()}
        with self.file.open() as handle:
            # Buffered and not fetched ahead, so that a row group of many gigabytes is streamed.
            parquet = pq.ParquetFile(handle, buffer_size=max(2**22 // max(len(names), 1), 2**14), pre_buffer=False)
            for group in range(entry[1], parquet.num_row_groups):
                metadata = parquet.metadata.row_group(group)
                # Dictionary encoding hides the size in memory, which the count of values shows.
                values = sum(metadata.column(index).num_values for index in range(metadata.num_columns))
                size = max(metadata.total_byte_size, 4 * values, 1)
                step = min(max(BLOCK_BYTES * metadata.num_rows // size, 1), 2**16)
                for batch in parquet.iter_batches(step, [group], sorted(set(names.values())), use_threads=False):
                    yield _rows_of(batch, names)


class ArrowTable(Table):
    """Both of Arrow's layouts: files with a footer, and the streams that Hugging Face datasets are saved as."""

    def find_names(self) -> list[str]:
        with self._open() as handle:
            return list(_arrow_reader(handle).schema.names)

    def find_entries(self) -> list[Entry]:
        return _numbered([batch.num_rows for batch in self._batches(0)])

    def read(self, entry: Entry, columns: dict[str, int]) -> Iterator[InputRows]:
        for batch in self._batches(entry[1]):
            step = min(max(BLOCK_BYTES * batch.num_rows // max(batch.nbytes, 1), 1), 2**16)
            yield from (_rows_of(batch.slice(start, step), columns) for start in range(0, batch.num_rows, step))

    def _open(self) -> pa.NativeFile:
        return pa.memory_map(self.file.path) if self.file.filesystem.type_name == "local" else self.file.open()

    def _batches(self, first: int) -> Iterator[pa.RecordBatch]:
        with self._open() as handle:
            reader = _arrow_reader(handle)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                yield from map(reader.get_batch, range(first, reader.num_record_batches))
            else:
                yield from (batch for index, batch in enumerate(reader) if index >= first)


class NpzTable(Table):
    """Each array is a column, and its first axis counts the rows."""

    def find_names(self) -> list[str]:
        with self.file.open() as handle, zipfile.ZipFile(handle) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]

    def find_entries(self) -> list[Entry]:
        used = match(named(self.config), self.names, self.file.name) if self.config.input is not None else {}
        with ExitStack() as stack:
            sizes = {self.names[at]: len(self._array(stack, at)[0]) for at in used.values() or range(len(self.names))}
        if len(set(sizes.values())) > 1:
            raise Refusal(
                f"The arrays of {self.file.name} differ in their number of rows: {sizes}. "
                "Set data.input and data.target to arrays that belong together."
            )
        return [(0, 0), (max(sizes.values(), default=0), 0)]

    def entry(self, row: int) -> Entry:
        return row, 0

    def read(self, entry: Entry, columns: dict[str, int]) -> Iterator[InputRows]:
        with ExitStack() as stack:
            arrays = {name: self._array(stack, position) for name, position in columns.items()}
            # An array with another number of rows, such as a list of class names, is no column.
            arrays = {name: array for name, array in arrays.items() if len(array[0]) == self.count}
            row_bytes = sum(stream.row_bytes for stream, _ in arrays.values())
            step = max(BLOCK_BYTES // max(row_bytes, 1), 1)
            for start in range(entry[0], self.count, step):
                size = min(step, self.count - start)
                taken = {name: stream.rows(start, size)[part] for name, (stream, part) in arrays.items()}
                yield InputRows(size, taken, nbytes=size * row_bytes)

    def _array(self, stack: ExitStack, position: int) -> tuple["_NpyStream", Any]:
        """The array that holds a column, and the index that picks the column from its rows."""
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(self.file.open())))
        return _NpyStream(stack.enter_context(archive.open(archive.namelist()[position])), self.file.name), ...


class NpyTable(NpzTable):
    """The array is the column `input`, or its fields are the columns. Other `.npy` files may be named as columns."""

    hint = "A .npy file is the one column `input`; name a file of labels beside it as data.target=labels.npy."

    def find_names(self) -> list[str]:
        with self.file.open() as handle:
            fields = _NpyStream(handle, self.file.name).dtype.names
        return [*(fields or ["input"]), *companions(self.config)]

    def _array(self, stack: ExitStack, position: int) -> tuple["_NpyStream", Any]:
        name = self.names[position]
        file = self.file.beside(name) if name.endswith(".npy") else self.file
        stream = _NpyStream(stack.enter_context(file.open()), file.name)
        return stream, name if name in (stream.dtype.names or ()) else ...


def companions(config: DataConfig) -> list[str]:
    """The `.npy` files that the config names as columns."""
    return [name for name in named(config) if name.endswith(".npy")]


class _NpyStream:
    """Reads rows of a saved array without loading it, and never unpickles."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        version = np.lib.format.read_magic(stream)
        header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        self.shape, self.by_column, self.dtype = header(stream)
        if self.dtype.hasobject:
            raise Refusal(
                f"{name} holds pickled Python objects, and loading them could run code. "
                "Save numbers or fixed-width strings, or use Parquet for rows of different lengths."
            )
        self.stream, self.start = stream, stream.tell()
        self.width = int(np.prod(self.shape[1:]))
        self.row_bytes = self.width * self.dtype.itemsize

    def __len__(self) -> int:
        return int(self.shape[0]) if self.shape else 0

    def rows(self, start: int, count: int) -> np.ndarray:
        size = self.dtype.itemsize
        if self.by_column:
            runs = [((column * len(self) + start) * size, count * size) for column in range(self.width)]
        else:
            runs = [(start * self.row_bytes, count * self.row_bytes)]
        data = bytearray()
        for offset, length in runs:
            self.stream.seek(self.start + offset)
            data += self.stream.read(length)
        array = np.frombuffer(data, self.dtype).reshape((count, *self.shape[1:]), order="F" if self.by_column else "C")
        return array.astype(array.dtype.newbyteorder("="), copy=False)


def _numbered(sizes: list[int]) -> list[Entry]:
    return [(row, index) for index, row in enumerate(accumulate(sizes, initial=0))]


def _arrow_reader(handle: pa.NativeFile) -> Any:
    has_footer = handle.read(6) == b"ARROW1"
    handle.seek(0)
    return pa.ipc.open_file(handle) if has_footer else pa.ipc.open_stream(handle)


def _rows_of(batch: pa.RecordBatch, columns: dict[str, Any]) -> InputRows:
    taken = {name: unwrapped(batch.column(key)) for name, key in columns.items()}
    return InputRows(batch.num_rows, taken, nbytes=sum(getattr(column, "nbytes", 0) for column in taken.values()))


def unwrapped(column: pa.Array) -> Column:
    """Without the encodings and extension types that Arrow has for the same values."""
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        return column.to_numpy_ndarray()
    if isinstance(column, pa.ExtensionArray):
        is_uuid = column.type.extension_name == "arrow.uuid"
        return pa.array([cell and str(cell) for cell in column.to_pylist()], pa.string()) if is_uuid else column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view()) else column
