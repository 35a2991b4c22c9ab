"""Hands onnxruntime a model with large weights as a private copy in temporary files.

In a message, the weights would be in memory several times over, and could not pass 2 GB. As inputs, they would not be
prepacked or fused, which changes both speed and results. And the user's own file may change while onnxruntime maps it.
"""

import atexit
import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import ModelError
from ..graph.weights import DataFile, Place, Weight, point_to, return_freed_memory, shift, side_by_side

_WORTH_FILES = 1 << 20  # bytes of weights
_MESSAGE_BYTES = 2**31 - (64 << 20)  # what a message has room for, beside its nodes
_FILE_BYTES = 32 << 20  # a file whose tensors onnxruntime has all prepacked is freed at once, so they are kept small
_ALIGNMENT = 4096


class Large(NamedTuple):
    tensor: ir.TensorProtocol
    is_shifted: bool = False  # whether onnxruntime gets these int8 codes as uint8

    def pieces(self) -> Iterator[np.ndarray]:
        tensor = self.tensor
        pieces = (
            tensor.data.pieces() if isinstance(tensor, Weight) else iter([np.frombuffer(tensor.tobytes(), np.uint8)])
        )
        return map(shift, pieces) if self.is_shifted else pieces


type Entry = tuple[onnx.TensorProto, Large]


def _in_files(entries: list[Entry]) -> list[list[Entry]]:
    files: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if entry[1].tensor.nbytes > room:
            files.append([])
            room = _FILE_BYTES
        files[-1].append(entry)
        room -= entry[1].tensor.nbytes
    return files


def _write(path: Path, entries: list[Entry]) -> None:
    offsets = []
    with path.open("wb") as file:
        for proto, large in entries:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offsets.append(file.tell())
            file.writelines(piece.data for piece in large.pieces())
            point_to(proto, path.name, offset=offsets[-1], length=large.tensor.nbytes)
    opened = functools.cache(lambda: DataFile(path, "a temporary copy of the weights"))
    for (_, (tensor, is_shifted)), offset in zip(entries, offsets):
        if isinstance(tensor, Weight) and tensor.data.is_in_memory:
            tensor.data.move_to(Place(opened(), offset, is_shifted))


def _remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if Path(folder).exists():  # Windows keeps a file for as long as it is open
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


def _with_entries(model: onnx.ModelProto, weights: Mapping[str, Large]) -> tuple[onnx.ModelProto, list[Entry]]:
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    entries = []
    for name, large in weights.items():
        dtype = ir.DataType.UINT8 if large.is_shifted else large.tensor.dtype
        entries.append(
            (whole.graph.initializer.add(name=name, dims=large.tensor.shape.numpy(), data_type=dtype), large)
        )
    return whole, entries


def _save(model: onnx.ModelProto, weights: Mapping[str, Large], folder: Path) -> str:
    whole, entries = _with_entries(model, weights)
    side_by_side(lambda file: _write(folder / f"{file[0]}.data", file[1]), [*enumerate(_in_files(entries))])
    (path := folder / "island.onnx").write_bytes(whole.SerializeToString())
    return str(path)


def _embed(model: onnx.ModelProto, weights: Mapping[str, Large]) -> bytes:
    whole, entries = _with_entries(model, weights)
    for proto, large in entries:
        proto.raw_data = b"".join(piece.tobytes() for piece in large.pieces())
    return whole.SerializeToString()


@contextlib.contextmanager
def with_weights(model: onnx.ModelProto, weights: Mapping[str, Large]) -> Iterator[str | bytes]:
    """The model with these further initializers, to be opened inside the block. The files lose their names after it."""
    total, path = sum(large.tensor.nbytes for large in weights.values()), None
    with contextlib.ExitStack() as cleanup:
        try:
            if total >= _WORTH_FILES:
                cleanup.callback(_remove, folder := tempfile.mkdtemp(prefix="qdq_ep-"))
                cleanup.callback(return_freed_memory)
                path = _save(model, weights, Path(folder))
                return_freed_memory()
        except OSError as error:
            if total > _MESSAGE_BYTES:
                raise ModelError(
                    f"the CPU needs a temporary copy of {total / 1e9:.1f} GB of weights, which cannot be written: "
                    f"{error.strerror}; set TMPDIR to a folder that has room"
                ) from error
        yield path or _embed(model, weights)
