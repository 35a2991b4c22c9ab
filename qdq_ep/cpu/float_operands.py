"""onnxruntime quantizes the float weights and bias of a Conv or Gemm between DQ and Q. That is not always harmless."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ..graph.graph import Graph, input_at, is_op

OPTIMIZER = "WeightBiasQuantization"
_LARGEST_CODE = 2**30
_FINEST_SHARE = 1 / 8  # of an output step, that the step of a quantized bias may be


def _is_harmed(graph: Graph, node: ir.Node) -> bool:
    x, weights, bias = (input_at(node, index) for index in range(3))
    sources = [value.producer() if value else None for value in (x, weights)]
    if not is_op(sources[0], "DequantizeLinear"):
        return False
    if not is_op(sources[1], "DequantizeLinear"):
        return True
    values = graph.constant(bias)
    if not bias or values is None or is_op(bias.producer(), "DequantizeLinear"):
        return False
    readers = graph.users.get(node.outputs[0], [])
    if len(readers) == 1 and is_op(readers[0], "Relu", "Clip"):
        readers = graph.users.get(readers[0].outputs[0], [])
    around = [*sources, *(reader for reader in readers if is_op(reader, "QuantizeLinear"))]
    scales = [graph.constant(input_at(neighbour, 1)) for neighbour in around if neighbour]
    x_scale, weight_scale, *output_scales = (np.abs(np.float64(np.nan if s is None else s)).ravel() for s in scales)
    if x_scale.size != 1 or weight_scale.size not in (1, values.size):
        return True
    step = x_scale * weight_scale
    fits = (np.abs(values.ravel()) < _LARGEST_CODE * step).all()
    return not (fits and all(step.max() <= _FINEST_SHARE * scale.min() for scale in output_scales))


def harmful_optimizers(graph: Graph, nodes: Iterable[ir.Node]) -> list[str]:
    """A float bias, which PyTorch exports, keeps the optimizer where it is harmless: without it no Conv is fused."""
    is_harmful = any(_is_harmed(graph, node) for node in nodes if is_op(node, "Conv", "ConvTranspose", "Gemm"))
    return [OPTIMIZER] if is_harmful else []
