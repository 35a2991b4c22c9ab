"""Feeds from files: .npy, .pb, .npz, and the `test_data_set` folders of onnx's tests."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ..errors import InputError, first_line
from ..graph.graph import Graph
from ..runtime.feeds import check_feed

Arrays = dict[str, np.ndarray]
# One feed, several, or a path that `FeedFiles` reads.
Feeds = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | os.PathLike

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_NUMBER = re.compile(r"(\d+)")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or first_line(error)}") from error
    except (ValueError, TypeError, EOFError, MemoryError, DecodeError, zipfile.BadZipFile, zlib.error) as error:
        is_pickle = "allow_pickle" in str(error)
        cause = "it holds pickled objects, which could run code; save plain arrays" if is_pickle else first_line(error)
        raise InputError(f"{path}: cannot be read: {cause}") from error


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _read_tensor(path: Path) -> tuple[str, np.ndarray]:
    with _reading(path):
        tensor = onnx.load_tensor(path, "protobuf")
        if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise InputError(f"{path}: not a TensorProto that holds its own data")
        return tensor.name, numpy_helper.to_array(tensor)


def read_array(path: Path) -> np.ndarray:
    if path.suffix == ".pb":
        return _read_tensor(path)[1]
    with _reading(path):
        if not _starts_with(path, _NPY):
            raise InputError(f"{path}: not a .npy file, or a pickled one; save it with numpy.save")
        return np.load(path, allow_pickle=False)


def retyped(feed: Mapping[str, np.ndarray], inputs: Sequence[ir.Value]) -> Arrays:
    """numpy's files keep ml_dtypes' arrays as bare bytes, which get the type that the model states."""
    types = {value.name: value.dtype.numpy() for value in inputs if value.dtype}
    return {
        name: array.view(types[name]) if name in types and array.dtype == f"V{types[name].itemsize}" else array
        for name, array in feed.items()
    }


def _in_natural_order(paths: Iterator[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: [int(x) if x.isdecimal() else x for x in _NUMBER.split(path.name)])


def _read_test_data_set(folder: Path, inputs: Sequence[ir.Value]) -> Arrays:
    tensors = [_read_tensor(file) for file in _in_natural_order(folder.glob("input_*.pb"))]
    if not tensors:
        raise InputError(f"{folder}: it has no input_0.pb")
    if all(name for name, _ in tensors):
        return dict(tensors)
    if len(tensors) != len(inputs):
        raise InputError(f"{folder}: it has {len(tensors)} unnamed inputs, but the model takes {len(inputs)}")
    return {str(value.name): array for value, (_, array) in zip(inputs, tensors)}


def read_feed(path: Path, inputs: Sequence[ir.Value]) -> Arrays:
    """From an .npz or a `test_data_set` folder; for a model with one input, from a .npy or .pb too."""
    if path.is_dir():
        return _read_test_data_set(path, inputs)
    if path.suffix in (".npy", ".pb"):
        if len(inputs) != 1:
            raise InputError(f"{path}: it holds one array, but the model takes {len(inputs)} inputs")
        return retyped({str(inputs[0].name): read_array(path)}, inputs)
    with _reading(path):
        if not _starts_with(path, _ZIP):
            raise InputError(f"{path}: not an .npz file, or a pickled one; save it with numpy.savez")
        with np.load(path, allow_pickle=False) as archive:
            return retyped(archive, inputs)


def check_arrays(graph: Graph, feed: Arrays) -> None:
    taken = [*graph.inputs, *(value for value in graph.overridable if value.name in feed)]
    check_feed({str(value.name): value for value in taken}, feed)


class FeedFiles(Sequence[Arrays]):
    """The feeds at a path: its one feed, or one for each entry of a folder. Each is read when it is asked for."""

    def __init__(self, path: str | os.PathLike, graph: Graph) -> None:
        path, self._graph = Path(path), graph
        self._paths = [path]
        if path.is_dir() and not (path / "input_0.pb").exists():
            entries = _in_natural_order(path.iterdir())
            self._paths = [e for e in entries if e.suffix in (".npz", ".npy", ".pb") or (e / "input_0.pb").exists()]
        if not self._paths:
            raise InputError(f"{path}: it has no .npz, .npy or .pb file and no test_data_set folder")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Arrays:  # type: ignore[override]
        path = self._paths[index]
        feed = read_feed(path, self._graph.inputs)
        try:
            check_arrays(self._graph, feed)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return feed


def as_feeds(feeds: Feeds, graph: Graph) -> Sequence[Mapping[str, Any]]:
    if isinstance(feeds, str | os.PathLike):
        return FeedFiles(feeds, graph)
    if isinstance(feeds, Mapping):
        return [feeds]
    if not feeds:
        raise InputError("there is no feed to run the model on")
    return feeds
