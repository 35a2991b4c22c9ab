"""A graph builder with WebNN's names and rules for its quantization ops. It emits ONNX."""

from .builder import MLContext, MLGraph, MLGraphBuilder
from .operand import MLOperand

__all__ = ["MLContext", "MLGraph", "MLGraphBuilder", "MLOperand"]
