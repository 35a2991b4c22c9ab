"""A node as onnxruntime will get it, with more nodes around it."""

from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper


class IntegerOperands(NamedTuple):
    """Places among the inputs of an integer op. Its activations come first."""

    zero: int  # of the activations; 0 where it finds that itself
    weights: int
    weights_zero: int


INTEGER_OPERANDS = {
    "MatMulInteger": IntegerOperands(2, 1, 3),
    "ConvInteger": IntegerOperands(2, 1, 3),
    "QLinearConv": IntegerOperands(2, 3, 5),
    "QLinearMatMul": IntegerOperands(2, 3, 5),
    "QGemm": IntegerOperands(2, 3, 5),
    "MatMulIntegerToFloat": IntegerOperands(4, 1, 5),
    "QAttention": IntegerOperands(6, 1, 7),
    "DynamicQuantizeMatMul": IntegerOperands(0, 1, 3),
}


def is_several(parameter: ir.Value | None) -> bool:
    return bool(parameter and parameter.shape and parameter.shape != (1,))


class Rewriter:
    def __init__(self, node: ir.Node) -> None:
        self.node = ir.serde.serialize_node(node)
        self._prefix = f"{next(filter(None, self.node.output), '')}/qdq_ep"
        self.before: list[onnx.NodeProto] = []
        self._after: list[onnx.NodeProto] = []

    @property
    def protos(self) -> list[onnx.NodeProto]:
        return [*self.before, self.node, *self._after]

    def _name(self) -> str:
        return f"{self._prefix}{len(self.before) + len(self._after)}"

    def add(self, op_type: str, *inputs: str, **given: Any) -> str:
        self.before.append(helper.make_node(op_type, inputs, [self._name()], **given))
        return self.before[-1].output[0]

    def again(self, op_type: str, *inputs: str) -> str:
        """An op with the node's own attributes."""
        result = self.add(op_type, *inputs)
        self.before[-1].attribute.extend(self.node.attribute)
        return result

    def constant(self, value: Any) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def wrap_output(self, op_type: str, *inputs: str, position: int = 0, output: int = 0, **given: Any) -> None:
        """Apply an op to a result of the node, which takes this position among its inputs, before earlier wraps."""
        inner = self._name()
        names = [*inputs[:position], inner, *inputs[position:]]
        self._after.insert(0, helper.make_node(op_type, names, [self.node.output[output]], **given))
        self.node.output[output] = inner
