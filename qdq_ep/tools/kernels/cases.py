"""The cases in a kernel package's test.json and bench.json, as models. docs/kernels.md describes the format."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...compiler import library
from ...compiler.program import Limits
from ...cpu.island import Oracle
from ...errors import AdapterError, InputError
from ...gpu.calibration import calibration
from ...gpu.timing import time_sustained
from ...graph.graph import Graph
from ...lowering.claims import Claims
from ...lowering.tracer import Lowering
from ...runtime.engine import Engine, Settings

_OPSET = 25
_DISTINCT_VALUES = 1_000_003  # a larger random tensor repeats these; a prime, so that rows differ


@dataclass(frozen=True)
class Case:
    spec: dict[str, Any]
    file: dict[str, Any]

    @property
    def name(self) -> str:
        return self.spec["name"]

    @property
    def kernels(self) -> list[str]:
        """Those that it must run."""
        return self.spec.get("kernels", [])

    def _array(self, tensor: dict[str, Any], seed: int) -> np.ndarray:
        dtype, shape, data = np.dtype(tensor["dtype"]), tensor["shape"], tensor.get("data", {"kind": "random"})
        count, rng = min(prod(shape), _DISTINCT_VALUES), np.random.default_rng(seed)
        values = data.get("values", data.get("value"))
        if isinstance(values, dict):
            values = self.file["fixtureArrays"][values["$ref"].rsplit("/", 1)[1]]
        elif values is None and "int" in dtype.name:
            limits = ml_dtypes.iinfo(dtype)
            values = rng.integers(data.get("low", limits.min), data.get("high", limits.max), count, endpoint=True)
        elif values is None:
            values = rng.uniform(data.get("low", -4), data.get("high", 4), count)
        return np.resize(np.asarray(values).astype(dtype), shape)

    def expected(self) -> list[np.ndarray | None]:
        """None for an output that the case leaves to the oracle."""
        return [self._array(y, 0) if "data" in y else None for y in self.spec.get("outputs", {"y": {}}).values()]

    def build(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """The model and its feed."""
        inputs = self.spec["inputs"]
        arrays = {name: self._array(tensor, seed) for seed, (name, tensor) in enumerate(inputs.items())}
        feed = {name: array for name, array in arrays.items() if not inputs[name].get("constant")}
        outputs = list(self.spec.get("outputs", "y"))
        if "nodes" in self.spec:
            nodes = [onnx.parser.parse_node(text) for text in self.spec["nodes"]]
        else:
            op_type = self.spec.get("op", self.file["op"]).removeprefix("ai.onnx.")
            nodes = [helper.make_node(op_type, list(arrays), outputs, **self.spec.get("attrs", {}))]
        graph = helper.make_graph(
            nodes,
            self.name,
            [
                helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
                for n, a in feed.items()
            ],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            [numpy_helper.from_array(array, name) for name, array in arrays.items() if name not in feed],
        )
        versions = {node.domain: 1 for node in nodes} | {"": self.spec.get("opset", _OPSET)}
        return helper.make_model(graph, opset_imports=[helper.make_opsetid(*item) for item in versions.items()]), feed


def read_cases(path: Path) -> list[Case]:
    file = json.loads(path.read_text())
    return [Case(spec, file) for spec in file["cases"]]


def wgsl_of(kernel: str) -> str:
    """A variant as it is rendered for the first test case that runs it, on an adapter with WebGPU's default limits."""
    cases = (case for package in library.packages() for case in read_cases(library.ROOT / package / "test.json"))
    case = next((case for case in cases if kernel in case.kernels), None)
    if case is None:
        raise InputError(f"there is no kernel {kernel!r}; `qdq-ep kernels` lists them, as package.variant")
    model, feed = case.build()
    graph = Graph(model)
    graph.fold_constants(Oracle(graph), keep_weights=True)
    (island,) = Claims(graph, "all").islands()
    dispatches = Lowering(graph, island, Oracle(graph), Limits()).trace(feed).program.dispatches
    return next(dispatch.source for dispatch in dispatches if dispatch.kernel == kernel)


@dataclass(frozen=True)
class KernelTiming:
    package: str
    case: str
    kernel: str
    seconds: float
    bytes_per_second: float
    share_of_copy: float  # of a copy kernel's bytes per second, in the same process
    operations_per_second: float


def _time_case(package: str, case: Case, adapter: int | str | None) -> KernelTiming:
    """Times the kernel that the case names, and not the changes of layout around it."""
    model, feed = case.build()
    engine = Engine(Graph(model), Settings("all", adapter))
    if engine.device is None:
        raise AdapterError(f"kernels cannot be timed: {engine.cpu_reason}")
    (island,) = engine.route.islands
    on_gpu = engine.gpu_island(island)
    piece, *_ = on_gpu.prepare(feed, whole=True).pieces
    timed = {i: d for i, d in enumerate(piece.plan.program.dispatches) if d.kernel in case.kernels}
    seconds = float(time_sustained(on_gpu.runner, piece, calibration(engine.device).tick)[list(timed)].sum())
    rate = sum(map(piece.plan.traffic, timed.values())) / seconds
    operations = sum(piece.plan.size(dispatch.operations) for dispatch in timed.values())
    copy_rate = calibration(engine.device).memory_bytes
    return KernelTiming(package, case.name, case.kernels[-1], seconds, rate, rate / copy_rate, operations / seconds)


def bench_kernels(
    adapter: int | str | None = None, package: str | None = None, progress: Callable[[list], Iterable] = iter
) -> list[KernelTiming]:
    if package is not None and package not in library.packages():
        raise InputError(f"there is no kernel package {package!r}; there are {', '.join(library.packages())}")
    packages = [package] if package else library.packages()
    cases = [(name, case) for name in packages for case in read_cases(library.ROOT / name / "bench.json")]
    return [_time_case(name, case, adapter) for name, case in progress(cases)]
