"""Finds attention where a model spells it out: MatMul, any scaling and masking, Softmax, MatMul.

A Q/DQ pair among them, or another reader of the scores, leaves them as they are.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ... import dtypes
from ..graph import Graph
from .steps import OURS, Flow, Step, chain_to, compound

ATTENTION = OURS, "Attention"
_PASSING = ("Cast", "Identity", "Reshape")
_SCORING = ("Add", "Sub", "Mul", "Div", "Where", "Tanh", "Max", "Min", *_PASSING)
_LONGEST_SCORING = 12  # steps


def _float_step(flow: Flow, value: ir.Value | None, *op_types: str, readers: int = 1) -> Step | None:
    return flow.private(value, *op_types, readers=readers) if value and value.dtype in dtypes.REALS else None


def _scoring(flow: Flow, scores: ir.Value | None) -> list[Step] | None:
    """From a product to this value."""

    def link(value: ir.Value) -> Step | None:
        return _float_step(flow, value, "MatMul", *_SCORING)

    return chain_to(scores, link, lambda step: step.op[1] == "MatMul", _LONGEST_SCORING)


def _nan_to_zero(graph: Graph, flow: Flow, value: ir.Value | None) -> list[Step]:
    """PyTorch writes Where(IsNaN(p), 0, p), for the rows that are wholly masked."""
    choice = _float_step(flow, value, "Where")
    test = flow.private(choice.inputs[0], "IsNaN") if choice else None
    if not choice or not test or test.inputs[0] is not choice.inputs[2]:
        return []
    fill = graph.constant(choice.inputs[1])
    return [test, choice] if fill is not None and fill.ndim <= 1 and fill.size == 1 and fill.item() == 0 else []


def _attention_ending_in(graph: Graph, flow: Flow, last: Step) -> Step | None:
    if last.op != ("", "MatMul"):
        return None
    after: list[Step] = []
    weights = last.inputs[0]
    while step := _float_step(flow, weights, *_PASSING):
        after, weights = [step, *after], step.inputs[0]
    zeroing = _nan_to_zero(graph, flow, weights)
    softmax = _float_step(flow, zeroing[0].inputs[0] if zeroing else weights, "Softmax", readers=1 + bool(zeroing))
    scoring = _scoring(flow, softmax.inputs[0]) if softmax else None
    if not softmax or not scoring:
        return None
    inner = {step.outputs[0] for step in scoring}
    masks = [x for step in scoring[1:] if step.op[1] not in _PASSING for x in step.reads if x not in inner]
    parts = [*scoring, softmax, *zeroing, *after, last]
    return compound(ATTENTION, parts, [*scoring[0].inputs, last.inputs[1], *masks], masks=tuple(masks))


def fuse_attention(graph: Graph, flow: Flow, steps: Sequence[Step]) -> list[Step]:
    found: list[Step] = []
    taken: set[ir.Node] = set()  # the result of one attention may be the scores of the next
    for step in steps:
        fused = _attention_ending_in(graph, flow, step)
        is_free = fused is not None and taken.isdisjoint(fused.stands_for)
        found.append(fused if fused and is_free else step)
        taken.update(found[-1].stands_for if is_free else ())
    return found
