"""The cases in a kernel package's test.json and bench.json, as models. docs/kernels.md describes the format."""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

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

    @property
    def needs_matrix_units(self) -> bool:
        return all(kernel.endswith("_matrix") for kernel in self.kernels)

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
