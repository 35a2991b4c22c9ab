"""Parses a model's file with one copy of its weights. Protobuf would hold the file, and then a second copy of each.

Only messages that are large are taken apart here; protobuf parses all that remains.
"""

import io
import uuid

import numpy as np
import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from .weights import LARGE, point_to

# The location of each tensor that was taken out, whose offset is its place among the others. No file can know it.
DETACHED = uuid.uuid4().hex

_VARINT, _DELIMITED = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST = 2**31  # bytes in a message
_DEEPEST = 100  # messages within messages, as in protobuf
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"]
_HOLDERS = ("GraphProto", "NodeProto", "AttributeProto", "TensorProto")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


class _Reader:
    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._position = stream, 0
        self.detached: list[np.ndarray] = []

    def _advance(self, wanted: int, got: int) -> None:
        if got != wanted:
            raise DecodeError
        self._position += got

    def _read(self, count: int) -> bytes:
        data = self._stream.read(count)
        self._advance(count, len(data))
        return data

    def _read_varint(self, first: bytes = b"") -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = first if first and not shift else self._read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise DecodeError

    def _detach(self, count: int) -> bytes:
        """The fields that stand for these bytes."""
        self.detached.append(data := np.empty(count, np.uint8))
        self._advance(count, self._stream.readinto(data.data))
        data.flags.writeable = False
        return point_to(onnx.TensorProto(), DETACHED, offset=len(self.detached) - 1).SerializeToString()

    def message(self, kind: Descriptor, end: int = _LONGEST, depth: int = 0) -> bytes:
        """Up to `end`; the outermost one may stop wherever the stream does."""
        fields: list[bytes] = []
        marker = b""
        while self._position < end and (first := self._stream.read(1)):
            self._position += 1
            number, wire_type = divmod(tag := self._read_varint(first), 8)
            if wire_type in _FIXED_BYTES:
                fields += _varint(tag), self._read(_FIXED_BYTES[wire_type])
                continue
            value = self._read_varint()
            if wire_type == _VARINT:
                fields += _varint(tag), _varint(value)
                continue
            if wire_type != _DELIMITED or self._position + value > end or depth > _DEEPEST:
                raise DecodeError
            field = kind.fields_by_number.get(number) if value >= LARGE else None
            if field is _RAW_DATA:
                marker = self._detach(value)
                continue
            inner = field.message_type if field else None
            is_holder = inner and inner.name in _HOLDERS
            data = self.message(inner, self._position + value, depth + 1) if is_holder else self._read(value)
            fields += _varint(tag), _varint(len(data)), data
        if depth and self._position != end:
            raise DecodeError
        return b"".join([*fields, marker])  # the last value of a field is the one that counts


def parse(stream: io.BufferedIOBase) -> tuple[onnx.ModelProto, list[np.ndarray]]:
    """The model without the bytes of its large tensors, and those bytes."""
    reader = _Reader(stream)
    return onnx.load_model_from_string(reader.message(onnx.ModelProto.DESCRIPTOR)), reader.detached
