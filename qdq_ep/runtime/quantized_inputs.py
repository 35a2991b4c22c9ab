"""Under `auto`, a large input that is only quantized crosses the bus as codes: a quarter of its bytes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..errors import Cause, Declined
from ..gpu.host_threads import LARGE_BYTES, PendingCodes
from ..graph.graph import Graph, input_at, is_op
from ..graph.partition import Island


class _Quantizer(NamedTuple):
    node: ir.Node
    scale: np.ndarray
    zero: np.ndarray


def _quantizer(graph: Graph, value: ir.Value) -> _Quantizer | None:
    """Its only reader, if that takes it from float32 to bytes with one constant scale."""
    users = graph.users.get(value, [])
    if len(users) != 1 or value.dtype != dtypes.FLOAT or not is_op(node := users[0], "QuantizeLinear"):
        return None
    codes, stated_zero = node.outputs[0], input_at(node, 2)
    if node.inputs[0] is not value or codes.dtype not in dtypes.BYTES or codes in graph.outputs:
        return None
    scale = graph.constant(node.inputs[1])
    zero = graph.constant(stated_zero) if stated_zero else np.zeros((), codes.dtype.numpy())
    if scale is None or zero is None or scale.dtype != np.float32 or not scale.size == zero.size == 1:
        return None
    is_plain = not node.attributes.get_int("precision") and not node.attributes.get_int("block_size")
    return _Quantizer(node, scale.reshape(()), zero.reshape(())) if is_plain else None


class QuantizedInputs:
    def __init__(self, graph: Graph, is_wanted: bool) -> None:
        found = {value: _quantizer(graph, value) for value in graph.inputs if is_wanted}
        self._quantizers = {value: quantizer for value, quantizer in found.items() if quantizer}

    def decline_large(self, island: Island, values: Mapping[ir.Value, Any]) -> None:
        """Raises Declined for a node of the island that should run on the CPU for these values."""
        for value, quantizer in self._quantizers.items():
            array = values[value]
            if type(array) is np.ndarray and array.nbytes >= LARGE_BYTES and value in island.inputs:
                text = "auto: it quantizes a large input on its way up, so that a quarter of the bytes cross"
                raise Declined(text, Cause.FEWER_BYTES, quantizer.node)

    def pending(self, value: ir.Value, array: np.ndarray) -> PendingCodes:
        _, scale, zero = self._quantizers[value]
        return PendingCodes(array, scale, zero)
