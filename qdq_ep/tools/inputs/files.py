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

from ...errors import InputError, one_line, warn
from ...graph.graph import Graph
from ...runtime.feeds import check_feed

type Arrays = dict[str, np.ndarray]
# One feed, several, or a path that `FeedFiles` reads.
type Feeds = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | os.PathLike

_NPY, _ZIP, _PICKLE = b"\x93NUMPY", b"PK", b"\x80"
_SUFFIXES = (".npz", ".npy", ".pb")
_TEST_INPUT = re.compile(r"input_\d+\.pb", re.IGNORECASE)
_PICKLED = "it holds pickled objects, which could run code; save plain arrays"
_NUMBER = re.compile(r"(\d+)")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or one_line(error)}") from error
    except (ValueError, TypeError, EOFError, MemoryError, DecodeError, zipfile.BadZipFile, zlib.error) as error:
        cause = _PICKLED if "allow_pickle" in str(error) else one_line(error)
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


def _is_tensor(path: Path) -> bool:
    return path.suffix.lower() == ".pb"


def read_array(path: Path) -> np.ndarray:
    if _is_tensor(path):
        return _read_tensor(path)[1]
    with _reading(path):
        if _starts_with(path, _NPY):
            return np.load(path, allow_pickle=False)
        if _starts_with(path, _ZIP):
            raise InputError(f"{path}: it is an archive such as .npz, not one array")
        if _starts_with(path, _PICKLE):
            raise InputError(f"{path}: {_PICKLED}")
    raise InputError(f"{path}: not a .npy, .npz or .pb file; make an array of it, and save that with numpy.save")


def retyped(feed: Mapping[str, np.ndarray], inputs: Sequence[ir.Value]) -> Arrays:
    """numpy's files keep ml_dtypes' arrays as bare bytes, which get the type that the model states."""
    types = {value.name: value.dtype.numpy() for value in inputs if value.dtype}
    return {
        name: array.view(types[name]) if name in types and array.dtype == f"V{types[name].itemsize}" else array
        for name, array in feed.items()
    }


def _is_hidden(name: str) -> bool:
    """macOS leaves such a twin beside each file that it copies or zips."""
    return name.startswith((".", "__MACOSX"))


def _entries(folder: Path) -> list[Path]:
    """In natural order."""
    with _reading(folder):
        paths = [path for path in folder.iterdir() if not _is_hidden(path.name)]
    return sorted(paths, key=lambda path: [int(x) if x.isdecimal() else x for x in _NUMBER.split(path.name.lower())])


def _test_inputs(path: Path) -> list[Path]:
    """Empty unless it is a `test_data_set` folder."""
    return [entry for entry in _entries(path) if _TEST_INPUT.fullmatch(entry.name)] if path.is_dir() else []


def _read_test_data_set(folder: Path, inputs: Sequence[ir.Value]) -> Arrays:
    tensors = [_read_tensor(file) for file in _test_inputs(folder)]
    if all(name for name, _ in tensors):
        return dict(tensors)
    if len(tensors) != len(inputs):
        raise InputError(f"{folder}: it has {len(tensors)} unnamed inputs, but the model takes {len(inputs)}")
    return {str(value.name): array for value, (_, array) in zip(inputs, tensors)}


def read_feed(path: Path, inputs: Sequence[ir.Value]) -> Arrays:
    """From an .npz or a `test_data_set` folder; for a model with one input, from a .npy or .pb too."""
    if path.is_dir():
        return _read_test_data_set(path, inputs)
    with _reading(path):
        if not _is_tensor(path) and _starts_with(path, _ZIP):
            with np.load(path, allow_pickle=False) as archive:
                arrays = {name: archive[name] for name in archive if not _is_hidden(name)}
            if others := [name for name, array in arrays.items() if not isinstance(array, np.ndarray)]:
                raise InputError(f"{path}: not an .npz file: its entry {others[0]!r} is no array")
            return retyped(arrays, inputs)
    array = read_array(path)
    if len(inputs) != 1:
        raise InputError(f"{path}: it holds one array, but the model takes {len(inputs)} inputs")
    return retyped({str(inputs[0].name): array}, inputs)


def feed_paths(path: Path) -> list[Path]:
    """The path itself if it is one feed; else the feeds in that folder."""
    if not path.is_dir() or _test_inputs(path):
        return [path]
    return [e for e in _entries(path) if (_test_inputs(e) if e.is_dir() else e.suffix.lower() in _SUFFIXES)]


def feed_files(path: Path) -> list[Path]:
    return [file for feed in feed_paths(path) for file in _test_inputs(feed) or [feed]]


def check_arrays(graph: Graph, feed: Arrays) -> None:
    taken = [*graph.inputs, *(value for value in graph.overridable if value.name in feed)]
    check_feed(taken, feed)


class FeedFiles(Sequence[Arrays]):
    """The feeds at a path: its one feed, or one for each entry of a folder. Each is read when it is asked for."""

    def __init__(self, path: str | os.PathLike, graph: Graph) -> None:
        path, self._graph = Path(path), graph
        self._paths = feed_paths(path)
        if not self._paths:
            raise InputError(f"{path}: it has no .npz, .npy or .pb file and no test_data_set folder")
        if self._paths != [path] and (others := sorted({*_entries(path)} - {*self._paths})):
            more = f" and {len(others) - 1} more" if others[1:] else ""
            warn(f"{path}: skipping {others[0].name!r}{more}: no .npz, .npy, .pb or test_data_set", UserWarning)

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
