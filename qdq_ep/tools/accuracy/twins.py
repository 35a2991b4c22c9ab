"""Finds the tensor of a float model that a quantized tensor stands for, by the names that quantizers keep."""

import math
import re
from typing import NamedTuple

import onnx_ir as ir

from ... import dtypes
from ...graph.graph import Graph, attributes, input_at, is_op
from .quantized import CODES_SUFFIX, Activation, Weight

_ADDED = re.compile(f"({CODES_SUFFIX}|_QuantizeLinear_Input|_Q4|_Q8|_DQ_Q4|_DQ_Q8)$")
_CLAMPS = ("Relu", "Clip")


class Twin(NamedTuple):
    value: ir.Value
    clamp: ir.Node | None  # a Relu or Clip that the quantizer removed, because the Q's range does its work

    @property
    def layer(self) -> ir.Node | None:
        """The node whose result the quantized model rounds. None for an input of the model."""
        before_clamp = self.clamp and self.clamp.inputs[0]
        return (before_clamp.producer() if before_clamp else None) or self.value.producer()


def clamp_limits(graph: Graph, clamp: ir.Node) -> tuple[float, float]:
    if is_op(clamp, "Relu"):
        return 0, math.inf
    given = attributes(clamp)
    low, high = (graph.constant(input_at(clamp, index)) for index in (1, 2))
    return (
        given.get("min", -math.inf) if low is None else low.item(),
        given.get("max", math.inf) if high is None else high.item(),
    )


class Twins:
    def __init__(self, quantized: Graph, original: Graph) -> None:
        self._quantized, self._original = quantized, original
        values = [*original.users, *original.outputs]
        self._values = {value.name: value for value in values if value.dtype in (*dtypes.FLOATS, None)}
        self._nodes = {node.name: node for node in original.nodes if node.name}
        self._kept = {node.name for node in quantized.nodes}

    def _named_like(self, *values: ir.Value | None) -> ir.Value | None:
        names = (name for value in values if value for name in (value.name, _ADDED.sub("", str(value.name))))
        return next((self._values[name] for name in names if name in self._values), None)

    def of_activation(self, activation: Activation) -> Twin | None:
        readers = self._quantized.users.get(activation.codes, ())
        restored = [reader.outputs[0] for reader in readers if is_op(reader, "DequantizeLinear")]
        value = self._named_like(activation.source, activation.codes, *restored)
        if value is None or self._original.is_constant(value):
            return None
        users = self._original.users.get(value, ())
        if not activation.source and len(users) == 1 and is_op(users[0], *_CLAMPS) and users[0].name not in self._kept:
            value = users[0].outputs[0]
        is_still_there = activation.source and is_op(activation.source.producer(), *_CLAMPS)
        return Twin(value, value.producer() if is_op(value.producer(), *_CLAMPS) and not is_still_there else None)

    def of_weight(self, weight: Weight) -> ir.Value | None:
        """By its name, or else by its place among the inputs of a node that kept its name."""
        candidates = [self._values.get(_ADDED.sub("", weight.name)), self._named_like(weight.holder)]
        for reader in self._quantized.users.get(weight.holder, ()):
            if reader.name in self._nodes and weight.holder in reader.inputs:
                candidates.append(input_at(self._nodes[reader.name], reader.inputs.index(weight.holder)))
        for value in candidates:
            if (array := self._original.constant(value)) is not None and array.shape == weight.dequantized.shape:
                return value
        return None
