"""Large tensors, of which the host keeps one copy at most: their bytes in memory, or their place in a file."""

import functools
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from .. import dtypes
from ..errors import ModelError

T = TypeVar("T")

LARGE = 64 << 10  # bytes; a smaller tensor is simply kept as an array

_PIECE = 1 << 20  # bytes; a copy through so much stays in the cache
_MOST_THREADS = 8


def side_by_side(work: Callable[[T], object], items: Iterable[T]) -> None:
    """Reading, writing and checksums all release the interpreter's lock."""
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


class Bytes:
    """Those of one tensor. Each read from a file must give the checksum that the first gave."""

    def __init__(self, source: np.ndarray | Place, count: int) -> None:
        self._source, self._count = source, count
        self._checksum: int | None = None

    @property
    def is_unread(self) -> bool:
        return isinstance(self._source, Place) and self._checksum is None

    def _check(self, file: DataFile, checksum: int) -> None:
        if self._checksum not in (None, checksum):
            raise file.changed()
        self._checksum = checksum

    def read(self) -> np.ndarray:
        source = self._source
        if isinstance(source, np.ndarray):
            return source
        data = np.empty(self._count, np.uint8)
        source.file.read_into(data, source.offset)
        self._check(source.file, zlib.crc32(data.data))
        return data

    def copy(self, write: Callable[[memoryview], object]) -> None:
        source = self._source
        if isinstance(source, np.ndarray):
            write(source.data)
            return
        buffer, checksum = np.empty(_PIECE, np.uint8), 0
        for start in range(0, self._count, _PIECE):
            piece = buffer[: self._count - start]
            source.file.read_into(piece, source.offset + start)
            checksum = zlib.crc32(piece.data, checksum)
            write(piece.data)
        self._check(source.file, checksum)

    def leave_memory(self, copy: Callable[[], Place]) -> None:
        """If they lie in memory, read them from this copy from now on."""
        if isinstance(source := self._source, np.ndarray):
            self._checksum, self._source = zlib.crc32(source.data), copy()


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


def take_checksums(tensors: Iterable[ir.TensorProtocol]) -> None:
    """From now on, a change to the files of these tensors is found."""
    unread = [tensor.data for tensor in tensors if isinstance(tensor, Weight) and tensor.data.is_unread]
    side_by_side(lambda data: data.copy(len), unread)
