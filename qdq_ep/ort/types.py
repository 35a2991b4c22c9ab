"""What onnxruntime infers for a model's outputs. Its schemas have no public API, so it is asked by opening one."""

import functools

import onnxruntime
from onnx_ir import DataType

from .opening import OrtError, open_session
from .options import PROBING

_BY_NAME = {f"tensor({dtype.name.lower()})": dtype for dtype in DataType}


def _open_and_read(model: bytes, options: onnxruntime.SessionOptions) -> dict[str, DataType | None]:
    try:
        session = open_session(model, options, ["CPUExecutionProvider"], **PROBING)
    except OrtError:
        return {}  # the island that is to run the node will name the fault
    return {output.name: _BY_NAME.get(output.type) for output in session.get_outputs()}


@functools.lru_cache(maxsize=1024)
def _with_default_options(model: bytes) -> dict[str, DataType | None]:
    return _open_and_read(model, onnxruntime.SessionOptions())


def output_types(model: bytes, options: onnxruntime.SessionOptions | None) -> dict[str, DataType | None]:
    """By name; None for what is no tensor."""
    return _open_and_read(model, options) if options else _with_default_options(model)
