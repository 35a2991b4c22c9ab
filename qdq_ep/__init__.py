"""Run quantized ONNX models on any GPU through wgpu, checked against onnxruntime."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import AdapterError, ClosedError, FallbackWarning, InputError, ModelError, OperandError, QdqError

if TYPE_CHECKING:
    from onnxruntime import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions

    from .binding import IOBinding, OrtValue
    from .generation.generator import Generator
    from .graph.declared import ModelMetadata, NodeArg
    from .session import InferenceSession, get_available_providers
    from .tools.accuracy.measurement import Accuracy, measure_accuracy
    from .tools.bench.benchmark import Benchmark, bench
    from .tools.compare.comparison import Comparison, compare
    from .tools.explain.explanation import Explanation, explain
    from .tools.profile.profiling import Profile, profile
    from .tools.tune import Tuning, tune

# Imported on first use, so that `qdq-ep --help` does not wait for onnx and onnxruntime.
_LAZY = {
    "onnxruntime": ("ExecutionMode", "GraphOptimizationLevel", "RunOptions", "SessionOptions"),
    ".binding": ("IOBinding", "OrtValue"),
    ".generation.generator": ("Generator",),
    ".graph.declared": ("ModelMetadata", "NodeArg"),
    ".session": ("InferenceSession", "get_available_providers"),
    ".tools.accuracy.measurement": ("Accuracy", "measure_accuracy"),
    ".tools.bench.benchmark": ("Benchmark", "bench"),
    ".tools.compare.comparison": ("Comparison", "compare"),
    ".tools.explain.explanation": ("Explanation", "explain"),
    ".tools.profile.profiling": ("Profile", "profile"),
    ".tools.tune": ("Tuning", "tune"),
}

__all__ = [
    "Accuracy",
    "AdapterError",
    "Benchmark",
    "ClosedError",
    "Comparison",
    "ExecutionMode",
    "Explanation",
    "FallbackWarning",
    "Generator",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OperandError",
    "OrtValue",
    "Profile",
    "QdqError",
    "RunOptions",
    "SessionOptions",
    "Tuning",
    "bench",
    "compare",
    "explain",
    "get_available_providers",
    "measure_accuracy",
    "profile",
    "tune",
]


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
