"""The quantized activations and weights of a graph, however it spells them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ... import dtypes
from ...cpu.island import Oracle
from ...cpu.reference import spread
from ...graph.graph import Graph, attributes, input_at, is_op
from ...ops.registry import record_of

type Values = Mapping[ir.Value, Any]

CODES_SUFFIX = "_quantized"  # onnxruntime's quantizers add it to the float tensor's name


class Activation(NamedTuple):
    node: ir.Node  # that makes the codes
    source: ir.Value | None  # the floats that it rounds, unless they exist only inside the op
    scale: ir.Value
    zero_point: ir.Value | None

    @property
    def codes(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def values(self) -> list[ir.Value]:
        return [value for value in (self.codes, self.source, self.scale, self.zero_point) if value]

    def parameters(self, graph: Graph, values: Values) -> list[np.ndarray]:
        """The scale and the zero point in float32: scalars, or one for each element."""
        found = []
        for value in (self.scale, self.zero_point):
            array = np.zeros(()) if value is None else values[value] if value in values else graph.constant(value)
            assert array is not None
            is_scalar = array.size == 1
            array = array.reshape(()) if is_scalar else spread(values[self.codes], array, attributes(self.node))
            found.append(array.astype(np.float32))
        return found

    def dequantized(self, graph: Graph, values: Values) -> np.ndarray:
        scale, zero_point = self.parameters(graph, values)
        return (values[self.codes].astype(np.float32) - zero_point) * scale


class Weight(NamedTuple):
    name: str  # of its codes
    holder: ir.Value  # what its readers read
    dtype: str
    dequantized: np.ndarray


def code_range(dtype: np.dtype) -> tuple[float, float]:
    if dtypes.of(dtype).is_integer():
        return dtypes.integer_range(dtypes.of(dtype))
    largest = float(ml_dtypes.finfo(dtype).max)
    return -largest, largest


def _fixed_values(graph: Graph) -> set[ir.Value]:
    """Those that depend on no input."""
    fixed: set[ir.Value] = set()
    for node in graph.nodes:
        if graph.reads[node] and all(value in fixed or graph.is_constant(value) for value in graph.reads[node]):
            fixed.update(node.outputs)
    return fixed


def activations(graph: Graph) -> list[Activation]:
    fixed, found = _fixed_values(graph), []
    for node in graph.nodes:
        if fixed.intersection(node.outputs):
            continue
        if is_op(node, "QuantizeLinear") and (scale := input_at(node, 1)):
            found.append(Activation(node, node.inputs[0], scale, input_at(node, 2)))
        elif is_op(node, "DynamicQuantizeLinear"):
            found.append(Activation(node, node.inputs[0], node.outputs[1], node.outputs[2]))
        elif (record := record_of(node)) and (at := record.result_scale) is not None and (scale := input_at(node, at)):
            found.append(Activation(node, None, scale, input_at(node, at + 1)))
    return found


def _behind_dequantize(graph: Graph) -> Iterator[Weight]:
    fixed = _fixed_values(graph)
    nodes = [node for node in graph.nodes if is_op(node, "DequantizeLinear") and node.outputs[0] in fixed]
    results = [node.outputs[0] for node in nodes]
    arrays = Oracle(graph)(graph.ancestors(results, lambda v: not graph.is_constant(v)), {}, results) if nodes else []
    for node, array in zip(nodes, arrays):
        if (codes := node.inputs[0]) and codes.dtype:
            yield Weight(str(codes.name), node.outputs[0], dtypes.name(codes.dtype), array)


def _by_their_names(graph: Graph) -> Iterator[Weight]:
    """Integer and QLinear ops get `w_quantized`, whose `w_scale` may be applied several nodes later."""
    named = {str(value.name): value for value in graph.users if graph.is_constant(value)}
    for name, value in named.items():
        stem, reader = name.removesuffix(CODES_SUFFIX), graph.users[value][0]
        codes, scale, zero_point = (graph.constant(named.get(n)) for n in (name, f"{stem}_scale", f"{stem}_zero_point"))
        if stem == name or codes is None or scale is None or is_op(reader, "DequantizeLinear"):
            continue
        axis = 0 if "Conv" in reader.op_type or attributes(reader).get("transB") else codes.ndim - 1
        shape = [-1 if index == axis else 1 for index in range(codes.ndim)]
        if scale.size == 1 or scale.size == codes.shape[axis]:
            centred = codes.astype(np.float32) - (0 if zero_point is None else zero_point.reshape(shape))
            yield Weight(name, value, codes.dtype.name, centred * scale.reshape(shape))


def _in_matmul_nbits(graph: Graph) -> Iterator[Weight]:
    """The product with an identity matrix is the weights, however they are packed."""
    for node in graph.nodes:
        if is_op(node, "MatMulNBits") and not input_at(node, 5) and graph.boundary([node]) == [node.inputs[0]]:
            given, x, codes = attributes(node), node.inputs[0], node.inputs[1]
            if x and x.dtype and codes:
                identity = np.eye(given["K"], dtype=x.dtype.numpy())[(None,) * (len(x.shape) - 2 if x.shape else 0)]
                product = Oracle(graph)([node], {x: identity}, node.outputs)[0].reshape(given["K"], -1)
                yield Weight(str(codes.name), codes, f"uint{given.get('bits', 4)}", product)


def weights(graph: Graph) -> Sequence[Weight]:
    return [*_behind_dequantize(graph), *_by_their_names(graph), *_in_matmul_nbits(graph)]
