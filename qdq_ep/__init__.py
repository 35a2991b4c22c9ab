"""Run quantized ONNX models on any GPU through wgpu, checked against onnxruntime."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import AdapterError, FallbackWarning, InputError, ModelError, QdqError

if TYPE_CHECKING:
    from .session import InferenceSession

# Imported on first use, so that `qdq-ep --help` does not wait for onnx and onnxruntime.
_LAZY = {"InferenceSession": ".session"}

__all__ = ["AdapterError", "FallbackWarning", "InferenceSession", "InputError", "ModelError", "QdqError"]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)
