"""Checks a feed against the model's inputs, with errors that say what to change."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..errors import InputError, first_line
from ..gpu.resident import GpuArray


def unknown_name(kind: str, name: object, known: Iterable[str]) -> InputError:
    names = list(known)
    close = difflib.get_close_matches(str(name), names, 1)
    advice = f"did you mean {close[0]!r}?" if close else f"it has {', '.join(map(repr, names[:8])) or 'none'}"
    return InputError(f"the model has no {kind} {name!r}; {advice}")


def stated_shape(value: ir.Value) -> list[int | str | None] | None:
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return [size.value if isinstance(size, ir.SymbolicDim) else size if size >= 0 else None for size in value.shape]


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
    if not isinstance(value.type, ir.TensorType) or value.dtype is None:
        return given
    wanted = value.dtype.numpy()
    if hasattr(given, "is_tensor"):  # an OrtValue
        given = given.numpy()
    if not isinstance(given, GpuArray):
        try:
            given = np.asarray(given, None if hasattr(given, "dtype") else wanted)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"input {value.name!r} is not an array of {wanted.name}: {first_line(error)}") from None
        if not given.dtype.isnative:
            given = given.astype(given.dtype.newbyteorder("="))
    if given.dtype != wanted and not (value.dtype == ir.DataType.STRING and given.dtype.kind in "OUS"):
        raise InputError(
            f"input {value.name!r} has type {given.dtype.name}, but the model takes {dtypes.name(value.dtype)}"
        )
    stated = stated_shape(value)
    # onnxruntime reads an empty stated shape as any shape.
    if stated and not _fits(given.shape, stated):
        shown = ", ".join(str(size if size is not None else "?") for size in stated)
        raise InputError(
            f"input {value.name!r} has shape {list(given.shape)}, but the model takes [{shown}]{_advice(given.shape, stated)}"
        )
    return given


def check_feed(inputs: Mapping[str, ir.Value], feed: Mapping[str, Any]) -> dict[ir.Value, Any]:
    for name in feed:
        if name not in inputs:
            raise unknown_name("input", name, inputs)
    missing = [
        name for name, value in inputs.items() if name not in feed and not isinstance(value.type, ir.OptionalType)
    ]
    if missing:
        raise InputError(f"the feed lacks input {', '.join(map(repr, missing))}")
    return {value: check_value(value, feed.get(name)) for name, value in inputs.items()}
