"""A matrix as the data pages of a Parquet list column, and back.

Arrow works out two nesting levels for every number, which costs several times as much as storing it. In rows of one
width those levels are a few runs, so a page is a short header followed by the matrix's own bytes.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gradmill.store.parquet import thrift
from gradmill.store.parquet.thrift import I32, STRUCT

PAGE_BYTES = 1 << 20
PLAIN, RLE = 0, 3  # Parquet's numbers for these encodings
_NULL_ROW, _NUMBER = 0, 3  # definition levels in an optional list of optional numbers
_NEW_ROW, _SAME_ROW = 0, 1  # repetition levels


class Page(NamedTuple):
    pieces: tuple[bytes | memoryview, ...]
    levels: int  # one for each number, and one for each null row
    plain_size: int  # in bytes, before compression


def encode(matrix: np.ndarray, valid: np.ndarray, codec: pa.Codec | None) -> Iterator[Page]:
    """The pages of a matrix whose rows are null where `valid` is false. Without a codec no number is copied."""
    width = matrix.shape[1]
    page_values = PAGE_BYTES // matrix.itemsize
    for start, stop in _runs(valid):
        if not valid[start]:
            rows = stop - start
            yield _page(_levels(_run(rows, _NEW_ROW), _run(rows, _NULL_ROW)), rows, matrix[:0], codec)
        elif width <= page_values:
            for first in range(start, stop, page_values // width):
                block = matrix[first : min(first + page_values // width, stop)]
                yield _page(_number_levels(len(block), width, _NEW_ROW), block.size, block, codec)
        else:
            for row in matrix[start:stop]:
                for first in range(0, width, page_values):
                    block = row[first : first + page_values]
                    levels = _number_levels(1, block.size, _SAME_ROW if first else _NEW_ROW)
                    yield _page(levels, block.size, block, codec)


def decode(file: pa.NativeFile, start: int, size: int, out: np.ndarray) -> None:
    """Fills `out` with the rows that are not null, from the uncompressed pages that `encode` made."""
    target = out.reshape(-1).view(np.uint8)
    position, filled = start, 0
    while position < start + size:
        file.seek(position)
        head = file.read(64)
        decoder = thrift.Decoder(head)
        page_size = decoder.struct()[3][1]
        values = decoder.position + position
        position = values + page_size
        for _ in ("repetition", "definition"):
            file.seek(values)
            values += 4 + int.from_bytes(file.read(4), "little")
        if position > values:
            file.seek(values)
            if file.readinto(target[filled : filled + position - values]) != position - values:
                raise ValueError("a page holds more or fewer numbers than its rows")
            filled += position - values
    if filled != target.size:
        raise ValueError("the pages hold fewer numbers than their rows")


def _runs(flags: np.ndarray) -> Iterator[tuple[int, int]]:
    edges = [0, *(np.flatnonzero(flags[1:] != flags[:-1]) + 1).tolist(), len(flags)]
    return zip(edges, edges[1:])  # noqa: RUF007


def _run(count: int, level: int) -> bytes:
    return thrift.varint(count << 1) + bytes([level]) if count else b""


def _levels(repetition: bytes, definition: bytes) -> bytes:
    return b"".join(len(runs).to_bytes(4, "little") + runs for runs in (repetition, definition))


@lru_cache(maxsize=16)
def _number_levels(rows: int, width: int, first: int) -> bytes:
    return _levels((_run(1, first) + _run(width - 1, _SAME_ROW)) * rows, _run(rows * width, _NUMBER))


@lru_cache(maxsize=16)
def _header(count: int, plain_size: int, stored_size: int) -> bytes:
    data_page = {1: (I32, count), 2: (I32, PLAIN), 3: (I32, RLE), 4: (I32, RLE)}
    return thrift.encode({1: (I32, 0), 2: (I32, plain_size), 3: (I32, stored_size), 5: (STRUCT, data_page)})


def _page(levels: bytes, count: int, block: np.ndarray, codec: pa.Codec | None) -> Page:
    values = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
    size = len(levels) + len(values)
    if codec is None:
        header = _header(count, size, size)
        return Page((header + levels, values), count, len(header) + size)
    packed = memoryview(codec.compress(levels + values)).cast("B")
    header = _header(count, size, len(packed))
    return Page((header, packed), count, len(header) + size)
