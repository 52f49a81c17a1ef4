"""Thrift's compact protocol, in which Parquet writes its footer and its page headers.

A struct is a dict from field number to (type, value), and a list is (type, items), so fields unknown here pass through.
"""

from typing import Any

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT = range(1, 13)
Struct = dict[int, tuple[int, Any]]


def varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def encode(struct: Struct) -> bytes:
    out = bytearray()
    previous = 0
    for number, (kind, value) in sorted(struct.items()):
        if number - previous <= 15:
            out.append((number - previous) << 4 | kind)
        else:
            out += bytes([kind]) + _encode_value(I16, number)
        if kind not in (TRUE, FALSE):  # a field's type is its truth value
            out += _encode_value(kind, value)
        previous = number
    out.append(0)
    return bytes(out)


def _encode_value(kind: int, value: Any) -> bytes:
    if kind in (I16, I32, I64):
        return varint(value << 1 ^ value >> 63)
    if kind == BINARY:
        return varint(len(value)) + value
    if kind in (LIST, SET):
        item_kind, items = value
        head = bytes([min(len(items), 15) << 4 | item_kind]) + (varint(len(items)) if len(items) >= 15 else b"")
        return head + b"".join(_encode_value(item_kind, item) for item in items)
    if kind == STRUCT and isinstance(value, dict):
        return encode(value)
    return value  # a struct encoded earlier, or a value of fixed width


class Decoder:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def struct(self) -> Struct:
        fields: Struct = {}
        number = 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(I16)
            kind = head & 15
            fields[number] = (kind, None if kind in (TRUE, FALSE) else self._value(kind))
        return fields

    def _value(self, kind: int) -> Any:
        if kind in (I16, I32, I64):
            number = self._varint()
            return number >> 1 ^ -(number & 1)
        if kind == BINARY:
            return self._take(self._varint())
        if kind in (LIST, SET):
            head = self._byte()
            count = self._varint() if head >> 4 == 15 else head >> 4
            return head & 15, [self._value(head & 15) for _ in range(count)]
        if kind == STRUCT:
            return self.struct()
        if kind in (TRUE, FALSE, BYTE, DOUBLE):
            return self._take(8 if kind == DOUBLE else 1)
        raise ValueError(f"Thrift type {kind} does not occur in Parquet's metadata")

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _take(self, count: int) -> bytes:
        self.position += count
        return self._data[self.position - count : self.position]

    def _varint(self) -> int:
        number = shift = 0
        while (byte := self._byte()) & 0x80:
            number |= (byte & 0x7F) << shift
            shift += 7
        return number | byte << shift
