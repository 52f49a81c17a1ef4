"""Splits delimited text into records and cells."""

import csv
import re
from functools import cached_property

from gradmill.data.formats import lines


class Malformed(bytes):
    """A line whose quotes do not pair up. It stands alone, so that it cannot swallow the rows after it."""


class Splitter:
    def __init__(self, delimiter: str, quoted: bool = True, padded: bool = False) -> None:
        self.delimiter, self.quoted, self.padded = delimiter, quoted, padded  # padded: spaces follow each delimiter

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[bytes], re.Pattern[bytes]]:
        """A whole record, and one that the text ends in the middle of."""
        delimiter, pad = re.escape(self.delimiter), " *+" if self.padded else ""
        opened = rf'{pad}"(?:[^"]++|"")*+'
        closed = '"' if self.delimiter == " " else '" *+'
        cell = rf'(?:{opened}{closed}|(?!{pad}")[^{delimiter}\r\n]*+)'
        whole, partial = rf"{cell}(?:{delimiter}{cell})*+(?:\r\n|\n|\r|\Z)", rf"(?:{cell}{delimiter})*+{opened}\Z"
        return re.compile(whole.encode()), re.compile(partial.encode())

    def records(self, text: bytes, final: bool) -> list[bytes]:
        every = lines.split_lines(text, final)
        if not self.quoted or b'"' not in text:
            return every
        whole, partial = self._patterns
        records: list[bytes] = []
        start = done = 0
        for line in every:
            if start == done:
                if b'"' not in line:
                    records.append(line)
                elif found := whole.match(text, start):
                    records.append(found.group())
                elif not final and partial.match(text, start):
                    break
                else:
                    records.append(Malformed(line))
                done += len(records[-1])
            start += len(line)
        return records

    def cells(self, record: bytes) -> list[str]:
        text = re.sub(r"\r\n?", "\n", record.rstrip(b"\r\n").decode(errors="surrogateescape"))
        if self.quoted and '"' in text and not isinstance(record, Malformed):
            csv.field_size_limit(max(csv.field_size_limit(), lines.ROW_LIMIT))
            return next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=self.padded))
        if self.delimiter == " ":
            return text.split()
        cells = text.split(self.delimiter)
        return [cell.lstrip(" ") for cell in cells] if self.padded else cells
