"""Nodes that onnxruntime cannot run, or runs against the specification, evaluated by onnx.reference."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx.reference import ReferenceEvaluator

from .. import dtypes
from ..graph.graph import Graph, attributes, input_at

_ORT_FLOATS = (dtypes.FLOAT, ir.DataType.FLOAT16)
_SATURATED = 2.0**20  # beyond every quantized range, yet safe to convert to int32
_NEWEST_REFERENCE = 25


def needs_reference(graph: Graph, node: ir.Node) -> bool:
    """Whether some supported onnxruntime gets this node wrong, or fails on it only once it runs."""
    if node.domain or node in graph.invalid or node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return False
    x, scale, y = (value.dtype if value else None for value in (node.inputs[0], node.inputs[1], node.outputs[0]))
    if x is None or scale is None or y is None:
        return False
    codes = y if node.op_type == "QuantizeLinear" else x
    if scale not in _ORT_FLOATS or codes.name.startswith(("FLOAT4", "FLOAT6")):
        return True
    if node.op_type == "DequantizeLinear":
        return y != scale
    given = attributes(node)
    blocked = given.get("block_size", 0) > 0
    return (
        x != scale
        or dtypes.division_type(graph.opset, scale, given.get("precision", 0)) != dtypes.FLOAT
        or (codes in dtypes.MINIFLOATS and not given.get("saturate", 1))
        or (blocked and (x != dtypes.FLOAT or codes.bitwidth < 8))
        or codes.bitwidth == 2
    )


def _evaluate(op_type: str, *inputs: np.ndarray | None, **given: Any) -> Any:
    feed = {f"input{index}": array for index, array in enumerate(inputs) if array is not None}
    node = helper.make_node(op_type, list(feed), ["y"], **given)
    return next(iter(ReferenceEvaluator(node, opsets={"": _NEWEST_REFERENCE}).run(None, feed)))


def spread(x: np.ndarray, scale: np.ndarray, given: Mapping[str, Any]) -> np.ndarray:
    """The scale, or zero point, that applies to each element of x."""
    where = {key: given[key] for key in ("axis", "block_size") if key in given}
    return _evaluate("DequantizeLinear", np.ones(x.shape, np.int8), scale.astype(np.float32), **where)


def _quantize(opset: int, node: ir.Node, x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None) -> Any:
    """onnx.reference gets the finished quotient: it divides in the wrong type, and wraps what is out of range."""
    given = attributes(node)
    division = dtypes.division_type(opset, dtypes.of(scale.dtype), given.pop("precision", 0)).numpy()
    top, bottom = (v.astype(np.float32).astype(division).astype(np.float32) for v in (x, spread(x, scale, given)))
    quotient = np.asarray(top / bottom).astype(division).astype(np.float32)
    if node.outputs[0].dtype not in dtypes.MINIFLOATS:
        quotient = np.asarray(np.nan_to_num(quotient, nan=-_SATURATED).clip(-_SATURATED, _SATURATED))
    return _evaluate("QuantizeLinear", quotient, np.ones(scale.shape, np.float32), zero, **given)


def _dequantize(node: ir.Node, x: np.ndarray, scale: np.ndarray, zero: np.ndarray | None = None) -> Any:
    given = attributes(node) | {"output_dtype": int(dtypes.FLOAT)}
    if x.dtype == np.int32 and zero is not None:  # onnx.reference would go through float64
        low, high = (spread(x, part, given).astype(np.int32) for part in (zero & 0xFFFF, zero >> 16))
        x, zero = np.asarray(x - (high << 16 | low)), None
    assert node.outputs[0].dtype
    return _evaluate("DequantizeLinear", x, scale.astype(np.float32), zero, **given).astype(
        node.outputs[0].dtype.numpy()
    )


class ReferenceNode:
    def __init__(self, graph: Graph, node: ir.Node) -> None:
        self._graph, self.node = graph, node

    def run(self, values: Mapping[ir.Value, Any]) -> list[Any]:
        graph, node = self._graph, self.node
        arrays = {value: values[value] if value in values else graph.constant(value) for value in graph.reads[node]}
        with np.errstate(all="ignore"):
            if not node.domain and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
                inputs: list[Any] = [arrays.get(input_at(node, index)) for index in range(3)]  # type: ignore[arg-type]
                is_quantize = node.op_type == "QuantizeLinear"
                return [
                    np.asarray(_quantize(graph.opset, node, *inputs) if is_quantize else _dequantize(node, *inputs))
                ]
            names = [str(value.name) for value in node.outputs if value.name]
            body = helper.make_graph(
                [ir.serde.serialize_node(node)],
                "reference",
                [helper.make_empty_tensor_value_info(str(value.name)) for value in arrays],
                [onnx.ValueInfoProto(name=name) for name in names],
            )
            evaluator = ReferenceEvaluator(body, opsets=dict(graph.model.opset_imports))
            return list(evaluator.run(None, {str(value.name): array for value, array in arrays.items()}))
