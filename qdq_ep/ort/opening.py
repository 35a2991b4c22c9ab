"""Opens an onnxruntime session, and makes its errors readable."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper

from ..errors import one_line
from .options import KEEPS_PAIRS, borrowed, entry

# Optimizations that change results by more than rounding: docs/numerics.md.
_UNSAFE_OPTIMIZERS = ("DoubleQDQPairsRemover", "QDQPropagationTransformer")
_IR_VERSION = 10
_STATUS = re.compile(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ")
# A line of onnxruntime's source, then the function there: its whole signature, or its bare name.
_SIGNATURE = (
    r"((virtual|static|const|void|bool|int|\w+_t) )*\S*::[^()]*\(([^()]|\([^()]*\))*\)( const)?( \[with [^]]*\])?"
)
_SOURCE = re.compile(rf"\S+\.(cc|h|cpp):\d+ ({_SIGNATURE}|\S+) ")
_Session = ort.InferenceSession  # as it is now: a program may put our class in its place, for a library to find


class OrtError(Exception):
    """onnxruntime's exceptions have no public base class."""


def cause(error: Exception) -> str:
    """onnxruntime's message, without the places in its source that come before the explanation."""
    return one_line(_SOURCE.sub("", _STATUS.sub("", " ".join(str(error).split()))) or error)


def make_model(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    imports = [helper.make_opsetid(*item) for item in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)


def open_session(
    model: Any, options: ort.SessionOptions, providers: Sequence[Any], disabled: Collection[str] = (), **settings: Any
) -> ort.InferenceSession:
    """With `settings` in place of those of the options."""
    merges_pairs = entry(options, KEEPS_PAIRS) == "0"
    try:
        with borrowed(options, **settings):
            return _Session(
                model,
                options,
                providers=[*providers],
                disabled_optimizers=[*_UNSAFE_OPTIMIZERS[merges_pairs:], *disabled],
                enable_fallback=False,  # it would print, and try again with every optimizer on
            )
    except Exception as error:
        raise OrtError(cause(error)) from error
