"""Checks a feed against the model's inputs, with errors that say what to change."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from math import inf, prod
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from .. import dtypes
from ..cpu.ort import from_ort_value
from ..errors import InputError, one_line
from ..gpu.resident import GpuArray
from ..graph.declared import stated_shape

# Windows has no sysconf, and needs no check: it never promises memory that it lacks.
_MEMORY_BYTES = inf if os.name == "nt" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


class Holder:
    """Stands for its array in a feed."""

    array: np.ndarray | GpuArray


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, 1)
    advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(map(repr, names[:8])) or 'none'}"
    return InputError(f"the model has no {kind} {name!r}; {advice}")


def require_memory(what: str, shape: Sequence[int], dtype: np.dtype) -> None:
    """Refuse at once what would otherwise end in swapping, or in the kernel killing the process."""
    needed = prod(shape) * dtype.itemsize
    if needed > _MEMORY_BYTES:
        raise InputError(
            f"{what} of shape {list(shape)} needs {needed / 2**30:,.0f} GiB, "
            f"but this machine has {_MEMORY_BYTES / 2**30:,.0f} GiB of memory"
        )


def native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _fits(shape: tuple[int, ...], stated: list[int | str | None]) -> bool:
    return len(shape) == len(stated) and all(
        want == size or not isinstance(want, int) for size, want in zip(shape, stated)
    )


def _advice(shape: tuple[int, ...], stated: list[int | str | None]) -> str:
    if len(shape) == 4 and _fits((shape[0], shape[3], shape[1], shape[2]), stated):
        return "; it looks like NHWC, so transpose it with (0, 3, 1, 2)"
    if len(shape) == 4 and _fits((shape[0], shape[2], shape[3], shape[1]), stated):
        return "; the model takes NHWC, so transpose it with (0, 2, 3, 1)"
    return "; it lacks the batch axis" if _fits((1, *shape), stated) else ""


def check_value(value: ir.Value, given: Any) -> Any:
    """As an array in native byte order. Sequences, maps and strings are left for onnxruntime to check."""
    given = given.array if isinstance(given, Holder) else given
    if not isinstance(value.type, ir.TensorType) or value.dtype is None:
        return np.asarray(given) if isinstance(given, GpuArray) else given
    wanted = value.dtype.numpy()
    if given is None:
        raise InputError(f"input {value.name!r} is None, but the model takes an array of {wanted.name}")
    if isinstance(given, onnxruntime.OrtValue):
        given = from_ort_value(given)
    if not isinstance(given, GpuArray):
        try:
            given = np.asarray(given, None if hasattr(given, "dtype") else wanted)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"input {value.name!r} is not an array of {wanted.name}: {one_line(error)}") from None
    is_text = value.dtype == ir.DataType.STRING and given.dtype.kind in "OUS"
    if given.dtype.name != wanted.name and not is_text:
        raise InputError(
            f"input {value.name!r} has type {given.dtype.name}, but the model takes {dtypes.name(value.dtype)}"
        )
    stated = stated_shape(value)
    # onnxruntime reads an empty stated shape as any shape.
    if stated and not _fits(given.shape, stated):
        shown = ", ".join(str(size if size is not None else "?") for size in stated)
        advice = _advice(given.shape, stated)
        raise InputError(f"input {value.name!r} has shape {list(given.shape)}, but the model takes [{shown}]{advice}")
    require_memory(f"input {value.name!r}", given.shape, given.dtype)
    return given if isinstance(given, GpuArray) else native(given)


class Checked(dict[str, Any]):
    """A feed that has passed: an array for each input of the model, in their order."""


class _Form:
    """What some inputs take, in a form that is quick to test."""

    def __init__(self, value: ir.Value) -> None:
        is_plain = isinstance(value.type, ir.TensorType) and value.dtype not in (None, ir.DataType.STRING)
        self._dtype = value.dtype.numpy() if is_plain and value.dtype else None
        self._stated = stated_shape(value)
        self._passed: tuple[int, ...] | None = None  # the latest shape that did

    def check(self, value: ir.Value, given: Any) -> Any:
        array = given.array if isinstance(given, Holder) else given
        if type(array) in (np.ndarray, GpuArray) and array.dtype is self._dtype:
            if array.shape == self._passed:
                return array
            if (not self._stated or _fits(array.shape, self._stated)) and 8 * array.size <= _MEMORY_BYTES:
                self._passed = array.shape
                return array
        return check_value(value, given)


class Feeds:
    def __init__(self, inputs: Iterable[ir.Value]) -> None:
        self._inputs = {str(value.name): value for value in inputs}
        alike: dict[str, _Form] = {}
        self._forms = {
            name: (value, alike.setdefault(repr((value.type, stated_shape(value))), _Form(value)))
            for name, value in self._inputs.items()
        }

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        if not isinstance(feed, Mapping):
            raise InputError(f"the feed is a dict from input names to arrays, not {type(feed).__name__}")
        for name in feed:
            if name not in self._inputs:
                raise unknown_name("input", name, self._inputs)
        needed = (name for name, value in self._inputs.items() if not isinstance(value.type, ir.OptionalType))
        if missing := [name for name in needed if name not in feed]:
            raise InputError(f"the feed lacks input {', '.join(map(repr, missing))}")

    def check(self, feed: Mapping[str, Any]) -> Checked:
        if type(feed) is Checked:
            return feed
        if type(feed) is not dict or feed.keys() != self._forms.keys():
            self._check_names(feed)
        return Checked({name: form.check(value, feed.get(name)) for name, (value, form) in self._forms.items()})


def check_feed(inputs: Sequence[ir.Value], feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
    return dict(zip(inputs, Feeds(inputs).check(feed).values()))
