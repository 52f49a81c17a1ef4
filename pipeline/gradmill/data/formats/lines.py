"""Text files as UTF-8 records, whatever their compression, encoding and line ends."""

import codecs
import logging
import lzma
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from gradmill.data.files import DataFile, compression_of
from gradmill.errors import Refusal

log = logging.getLogger(__name__)

CHUNK_BYTES = 2**20
ROW_LIMIT = 2**26
BLANK_LIMIT = 2**22  # bytes of blank lines in a row

# Takes whole lines, and whether no more can follow. Returns the records that are complete, ends of line included.
Splitter = Callable[[bytes, bool], list[bytes]]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def split_lines(text: bytes, final: bool) -> list[bytes]:
    return text.splitlines(keepends=True)


def chunks(file: DataFile, encoding: str = "utf-8", offset: int = 0) -> Iterator[bytes]:
    """The text as UTF-8, from an offset into that form. Bytes that the encoding lacks stay invalid."""
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)(errors="gradmill.mark")
    limits = _Limits(file.name)
    with ExitStack() as stack:
        stream = _decompressed(file, stack)
        if not decoder and not compression_of(file.name):
            stream.seek(offset)
            offset = 0
        while chunk := stream.read(CHUNK_BYTES):
            if decoder:
                chunk = decoder.decode(chunk).encode(errors="surrogateescape")
            limits.check(chunk)
            if len(chunk) > offset:
                yield chunk[offset:]
            offset = max(offset - len(chunk), 0)


codecs.register_error("gradmill.mark", lambda error: ("\udcff", error.end))


class _Limits:
    """Refuses a file at the first pass over it. A small archive can hold gigabytes without a row."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._line_bytes = self._blank_bytes = 0

    def check(self, chunk: bytes) -> None:
        last_break = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        self._line_bytes = self._line_bytes + len(chunk) if last_break < 0 else len(chunk) - last_break - 1
        self._blank_bytes = self._blank_bytes + len(chunk) if chunk.isspace() else 0
        if self._line_bytes > ROW_LIMIT:
            raise _too_long(self._name)
        if self._blank_bytes > BLANK_LIMIT:
            raise Refusal(
                f"{self._name} has more blank lines in a row than the limit of {BLANK_LIMIT >> 20} MB. Remove them."
            )


def _too_long(name: str) -> Refusal:
    return Refusal(
        f"A row of {name} is longer than the limit of {ROW_LIMIT >> 20} MB. Check that the file has line breaks, "
        "as JSON Lines has after each object, or store rows this large as Parquet."
    )


def records(text: Iterable[bytes], split: Splitter, name: str) -> Iterator[list[bytes]]:
    """Lists of records that add up to the text, blank ones included, so that their lengths give offsets."""
    held, enough = b"", 0
    for chunk in text:
        held += chunk
        if len(held) < enough:
            continue
        end = max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        complete = split(held[:end], False) or (split(held[:end], True)[:1] if len(held) > ROW_LIMIT else [])
        if len(complete[0] if complete else held) > ROW_LIMIT:
            raise _too_long(name)
        held = held[sum(map(len, complete)) :]
        enough = min(2 * len(held), ROW_LIMIT + 1)  # a long record is not searched again for every chunk
        if complete:
            yield complete
    if held:
        yield split(held, True)


def detect_encoding(file: DataFile, declared: str | None) -> str:
    if declared:
        return codecs.lookup(declared).name.removesuffix("-sig")
    first = next(chunks(file), b"")
    for mark, encoding in _MARKS:
        if first.startswith(mark):
            return encoding
    if first.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise Refusal(f"{file.name} is not text but an archive, a spreadsheet or Parquet. Give it its proper suffix.")
    even, odd = first[0:4096:2].count(0), first[1:4096:2].count(0)
    if max(even, odd) > len(first[:4096]) // 20:
        return "utf-16-be" if even > odd else "utf-16-le"
    valid = invalid = in_runs = 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
    for chunk in chunks(file):
        if not chunk.isascii():
            text = decoder.decode(chunk)
            stray = len(re.findall("[\udc80-\udcff]", text))
            invalid, valid = invalid + stray, valid + len(text) - len(text.encode("ascii", "ignore")) - stray
            in_runs += sum(map(len, re.findall(rb"[\x80-\xff]{3,}", chunk))) if stray else 0
    if invalid <= valid:
        return "utf-8"  # a damaged row gets a status
    if in_runs > invalid / 2:
        raise Refusal(
            f"{file.name} is neither UTF-8 nor Western European text. Set data.encoding, such as cp1251 or shift_jis."
        )
    log.warning("%s is not UTF-8, and is read as Windows-1252. Set data.encoding if it is something else.", file.name)
    return "cp1252"


def _decompressed(file: DataFile, stack: ExitStack) -> Any:
    stream, compression = stack.enter_context(file.open()), compression_of(file.name)
    if compression == "xz":
        return stack.enter_context(lzma.open(stream))
    if compression == "zip":
        archive = stack.enter_context(zipfile.ZipFile(stream))
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise Refusal(f"{file.name} holds {len(names)} files. Unpack it, and set data.path to the folder.")
        return stack.enter_context(archive.open(names[0]))
    return stack.enter_context(pa.CompressedInputStream(stream, compression)) if compression else stream
