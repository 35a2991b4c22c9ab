"""Moves a per-tensor Q above the reshapes and transposes that lead only to it.

The Q then joins the epilogue of the kernel before, and codes move in place of floats.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from ..graph import Graph
from ..types import DOMAINS
from .steps import Step


def _is_per_tensor_quantizer(graph: Graph, step: Step) -> bool:
    if step.op not in [(domain, "QuantizeLinear") for domain in DOMAINS]:
        return False
    return all((array := graph.stored(value)) is not None and array.size == 1 for value in step.reads[1:])


def _quantized_first(chain: Sequence[Step], quantizer: Step) -> list[Step]:
    """The values between keep their names, but hold codes."""
    result = quantizer.outputs[0]
    codes = [ir.Value(name=step.outputs[0].name, type=result.type) for step in chain[:-1]]
    inputs, outputs = [ir.Value(type=result.type), *codes], [*codes, result]
    moved = [replace(step, inputs=(x, *step.inputs[1:]), outputs=(y,)) for step, x, y in zip(chain, inputs, outputs)]
    return [replace(quantizer, inputs=(chain[0].inputs[0], *quantizer.inputs[1:]), outputs=(inputs[0],)), *moved]


def hoist_quantizers(
    graph: Graph, steps: Sequence[Step], outputs: Collection[ir.Value], rearranges: Callable[[Step], bool]
) -> list[Step]:
    producers = {value: step for step in steps for value in step.outputs}
    readers: dict[ir.Value, list[Step]] = defaultdict(list)
    for step in steps:
        for value in () if step.reads_only_shapes else step.reads:
            readers[value].append(step)

    def rearranger_before(reader: Step) -> Step | None:
        value = reader.reads[0]
        producer = producers.get(value)
        is_only_reader = readers[value] == [reader] and value not in outputs
        return producer if producer and is_only_reader and rearranges(producer) else None

    replaced: dict[Step, list[Step]] = {}
    same_shape: dict[ir.Value | None, ir.Value] = {}
    for quantizer in (step for step in steps if _is_per_tensor_quantizer(graph, step)):
        chain: list[Step] = []
        while earlier := rearranger_before(chain[0] if chain else quantizer):
            chain.insert(0, earlier)
        if chain:
            first, *moved = _quantized_first(chain, quantizer)
            replaced |= {old: [new] for old, new in zip(chain, moved)} | {chain[0]: [first, moved[0]], quantizer: []}
            same_shape |= {old.outputs[0]: new.outputs[0] for old, new in zip(chain, moved)}
    for step in steps:
        if step.reads_only_shapes and step.inputs[0] in same_shape:
            replaced[step] = [replace(step, inputs=(same_shape[step.inputs[0]],))]
    return [new for step in steps for new in replaced.get(step, [step])]
