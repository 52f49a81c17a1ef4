"""A Parquet file whose `gradient` column is written at the speed of a copy.

Arrow encodes the schema and every other column, one row group at a time. This joins those pieces with the pages of
`gradmill.store.parquet.pages` and writes the footer. Field numbers are those of Apache Parquet's parquet.thrift.
"""

from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from gradmill.store.parquet import pages, thrift
from gradmill.store.parquet.thrift import BINARY, I32, I64, LIST, STRUCT, Struct

_MAGIC = b"PAR1"
_FILE_ROWS, _FILE_GROUPS, _FILE_NOTES = 3, 4, 5
_GROUP_CHUNKS, _GROUP_PLAIN_SIZE, _GROUP_ROWS, _GROUP_START, _GROUP_SIZE = 1, 2, 3, 5, 6
_CHUNK_OFFSET, _CHUNK_COLUMN = 2, 3
_TYPE, _ENCODINGS, _PATH, _CODEC, _LEVELS, _PLAIN_SIZE, _SIZE = range(1, 8)
_DATA_START, _DICTIONARY_START = 9, 11


class ParquetFile:
    def __init__(self, sink: BinaryIO, schema: pa.Schema, compression: str) -> None:
        self.size = 0
        self._sink = sink
        self._hash = xxhash.xxh3_64()
        self._codec = None if compression == "none" else pa.Codec(compression)
        scalars = [field.name for field in schema if not pa.types.is_nested(field.type)]
        self._options: dict[str, Any] = {
            "compression": compression,
            "use_dictionary": ["status"],
            "write_statistics": scalars,
            "write_page_index": False,  # its offsets would not survive the move
        }
        self._footer = self._encode(schema.empty_table(), store_schema=True)[1]
        self._groups: list[bytes] = []
        self._rows = 0
        self._write(_MAGIC)

    def write_group(self, table: pa.Table, gradient: np.ndarray | None, valid: np.ndarray) -> None:
        """Adds a row group. The table's own `gradient` column only marks the place of the matrix."""
        encoded, footer = self._encode(table, store_schema=False)
        (group,) = footer[_FILE_GROUPS][1][1]
        start = self.size
        columns = []
        for chunk in group[_GROUP_CHUNKS][1][1]:
            column = chunk[_CHUNK_COLUMN][1]
            if gradient is not None and column[_PATH][1][1] == [b"gradient", b"list", b"element"]:
                columns.append(self._write_matrix(column, gradient, valid))
            else:
                columns.append(self._copy_column(column, encoded))
        chunks = [{_CHUNK_OFFSET: (I64, 0), _CHUNK_COLUMN: (STRUCT, column)} for column in columns]
        placed: Struct = {
            _GROUP_CHUNKS: (LIST, (STRUCT, chunks)),
            _GROUP_PLAIN_SIZE: (I64, sum(column[_PLAIN_SIZE][1] for column in columns)),
            _GROUP_ROWS: (I64, len(table)),
            _GROUP_START: (I64, start),
            _GROUP_SIZE: (I64, self.size - start),
        }
        self._groups.append(thrift.encode(placed))
        self._rows += len(table)

    def finish(self, key: bytes, note: bytes) -> str:
        """Writes the footer, with one more entry of metadata. Returns the checksum of the whole file."""
        notes = [*self._footer[_FILE_NOTES][1][1], {1: (BINARY, key), 2: (BINARY, note)}]
        self._footer[_FILE_NOTES] = (LIST, (STRUCT, notes))
        self._footer[_FILE_ROWS] = (I64, self._rows)
        self._footer[_FILE_GROUPS] = (LIST, (STRUCT, self._groups))
        footer = thrift.encode(self._footer)
        self._write(footer + len(footer).to_bytes(4, "little") + _MAGIC)
        return self._hash.hexdigest()

    def _encode(self, table: pa.Table, store_schema: bool) -> tuple[memoryview, Struct]:
        buffer = pa.BufferOutputStream()
        pq.write_table(table, buffer, row_group_size=max(len(table), 1), store_schema=store_schema, **self._options)
        encoded = memoryview(buffer.getvalue()).cast("B")
        footer_size = int.from_bytes(encoded[-8:-4], "little")
        return encoded, thrift.Decoder(bytes(encoded[-8 - footer_size : -8])).struct()

    def _copy_column(self, column: Struct, encoded: memoryview) -> Struct:
        starts = {field: column[field][1] for field in (_DATA_START, _DICTIONARY_START) if field in column}
        first = min(starts.values())
        moved = column | {field: (I64, start - first + self.size) for field, start in starts.items()}
        self._write(encoded[first : first + column[_SIZE][1]])
        return moved

    def _write_matrix(self, column: Struct, matrix: np.ndarray, valid: np.ndarray) -> Struct:
        start, levels, plain_size = self.size, 0, 0
        for page in pages.encode(matrix, valid, self._codec):
            for piece in page.pieces:
                self._write(piece)
            levels += page.levels
            plain_size += page.plain_size
        return {field: column[field] for field in (_TYPE, _PATH, _CODEC)} | {
            _ENCODINGS: (LIST, (I32, [pages.PLAIN, pages.RLE])),
            _LEVELS: (I64, levels),
            _PLAIN_SIZE: (I64, plain_size),
            _SIZE: (I64, self.size - start),
            _DATA_START: (I64, start),
        }

    def _write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._sink.write(data)
        self.size += len(data)
