"""Large tensors, of which the host keeps one copy at most: their bytes in memory, or their place in a file."""

import ctypes
import functools
import mmap
import os
import platform
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from .. import dtypes
from ..errors import ModelError

LARGE = 64 << 10  # bytes; a smaller tensor is simply kept as an array

_PIECE = 1 << 20  # bytes; a copy through so much stays in the cache
_SPAN = 32  # pieces that one thread takes; a language model's table may be half of its file
_MOST_THREADS = 8
_SHIFT = np.uint8(128)


def side_by_side[T](work: Callable[[T], object], items: Sequence[T]) -> None:
    """Reading, writing and checksums all release the interpreter's lock."""
    if len(items) == 1:
        work(items[0])
        return
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        list(threads.map(work, items))


class DataFile:
    """Kept open, so that it may be deleted or renamed. It is never mapped: a map of a file that shrinks is fatal."""

    def __init__(self, path: Path, description: str) -> None:
        self.description = description
        self._file, self._lock = path.open("rb"), threading.Lock()
        weakref.finalize(self, self._file.close)

    def read_into(self, data: np.ndarray, offset: int) -> None:
        try:
            with self._lock:
                self._file.seek(offset)
                count = self._file.readinto(data.data)
        except OSError as error:
            raise ModelError(f"{self.description} cannot be read: {error.strerror}") from error
        if count != data.size:
            raise self.changed()

    def changed(self) -> ModelError:
        return ModelError(f"{self.description} has changed since the model was opened; open the model again")


class Place(NamedTuple):
    file: DataFile
    offset: int
    is_shifted: bool = False  # whether the file holds int8 values as uint8

    def read_into(self, data: np.ndarray, start: int = 0) -> None:
        self.file.read_into(data, self.offset + start)
        if self.is_shifted:
            data ^= _SHIFT


class Bytes:
    """Those of one tensor. Each read of a piece from a file must give the checksum that the first gave."""

    def __init__(self, source: np.ndarray | Place, count: int) -> None:
        self._source, self._count, self._starts = source, count, range(0, count, _PIECE)
        self._checksums: dict[int, int] = {}  # by where a piece starts

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._source, np.ndarray)

    @property
    def _spans(self) -> list[range]:
        return [self._starts[first : first + _SPAN] for first in range(0, len(self._starts), _SPAN)]

    def _checked(self, source: Place, piece: np.ndarray, start: int) -> np.ndarray:
        source.read_into(piece, start)
        if self._checksums.setdefault(start, checksum := zlib.crc32(piece.data)) != checksum:
            raise source.file.changed()
        return piece

    def read(self) -> np.ndarray:
        source = self._source
        if isinstance(source, np.ndarray):
            return source
        data = np.empty(self._count, np.uint8)

        def fill(span: range) -> None:
            data[span.start : span.stop : mmap.PAGESIZE] = 0  # so that no page is faulted in under the file's lock
            for start in span:
                self._checked(source, data[start : start + _PIECE], start)

        side_by_side(fill, self._spans)
        return data

    def pieces(self, span: range | None = None) -> Iterator[np.ndarray]:
        """Each is valid only until the next is asked for."""
        source, buffer = self._source, np.empty(_PIECE, np.uint8)
        for start in span or self._starts:
            if isinstance(source, np.ndarray):
                yield source[start : start + _PIECE]
            else:
                yield self._checked(source, buffer[: self._count - start], start)

    def unread_spans(self) -> list[range]:
        return [] if self.is_in_memory else [span for span in self._spans if span[-1] not in self._checksums]

    def move_to(self, copy: Place) -> None:
        """Read them from this copy from now on."""
        self._checksums = {start: zlib.crc32(piece.data) for start, piece in zip(self._starts, self.pieces())}
        self._source = copy


def as_tensor(data: Bytes, dtype: ir.DataType, shape: tuple[int, ...], name: str | None) -> ir.TensorProtocol:
    if dtype.bitwidth == 6:  # onnx packs these across bytes
        return ir.tensor(onnx.helper.make_tensor(name or "", dtype, shape, data.read().tobytes(), raw=True))
    is_packed = dtype.bitwidth < 8
    values = dtypes.from_storage(data.read(), dtype, prod(shape)) if is_packed else data.read().view(dtype.numpy())
    return ir.Tensor(values.reshape(shape), name=name)


class Weight(ir.LazyTensor):
    def __init__(self, data: Bytes, like: ir.TensorProtocol) -> None:
        shape = tuple(like.shape.numpy())
        read = functools.partial(as_tensor, data, like.dtype, shape, like.name)
        super().__init__(read, like.dtype, ir.Shape(shape), name=like.name)
        self.data = data


def point_to(proto: onnx.TensorProto, location: str, **place: int) -> onnx.TensorProto:
    """Make it external data, with an offset or a length. onnx's own helper wants the bytes to be there first."""
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **place}.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def shift(codes: np.ndarray) -> np.ndarray:
    """int8 codes as the uint8 codes that are 128 higher."""
    return codes.view(np.uint8) ^ _SHIFT


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def return_freed_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for reuse, and most weights are such blocks."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def take_checksums(tensors: Iterable[ir.TensorProtocol]) -> None:
    """From now on, a change to the files of these tensors is found."""
    weights = (tensor.data for tensor in tensors if isinstance(tensor, Weight))
    unread = [data.pieces(span) for data in weights for span in data.unread_spans()]
    side_by_side(lambda pieces: sum(map(len, pieces)), unread)
