"""Which assumptions about an adapter a node's kernel rests on."""

import onnx_ir as ir

from .. import dtypes
from ..compiler.assumptions import Assumption
from ..graph.graph import is_op

_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QGemm")
_DEQUANTIZING = ("DequantizeLinear", "MatMulNBits", "GatherBlockQuantized")
_PRODUCTS = """Conv ConvTranspose ConvInteger QLinearConv MatMulInteger QLinearMatMul QGemm MatMulIntegerToFloat
    DynamicQuantizeMatMul""".split()


def relies_on(node: ir.Node, assumption: Assumption) -> bool:
    quantizes = is_op(node, *_QUANTIZING) or node.op_type.startswith("QLinear")
    match assumption:
        case Assumption.TIES:
            return quantizes or is_op(node, "Round")
        case Assumption.SUBNORMALS:
            return quantizes or is_op(node, *_DEQUANTIZING)
        case Assumption.DOT_PRODUCTS:
            return is_op(node, "MatMul", "Gemm", *_PRODUCTS)  # only the trace shows whether a MatMul sums integers
    return any(value and value.dtype in dtypes.FLOATS for value in (*node.inputs, *node.outputs))
