"""Finds a Cast to integers whose result a Where partly discards.

Models that bucket relative positions take the logarithm of 0 there. An infinity would send the run to the CPU.
"""

from collections.abc import Sequence

import onnx_ir as ir

from ... import dtypes
from .steps import OURS, Flow, Step, chain_to, compound

CHOSEN_CAST = OURS, "ChosenCast"
_BETWEEN = ("Add", "Sub", "Mul", "Min", "Max", "Cast")
_LONGEST = 5  # steps


def _from_a_cast(flow: Flow, chosen: ir.Value | None) -> list[Step] | None:
    def link(value: ir.Value) -> Step | None:
        step = flow.producers.get(value) if value.dtype in dtypes.INTEGERS else None
        return step if step and not step.op[0] and step.op[1] in _BETWEEN else None

    return chain_to(chosen, link, lambda step: step.reads[0].dtype in dtypes.FLOATS, _LONGEST)


def _choice(flow: Flow, last: Step) -> Step | None:
    if last.op != ("", "Where"):
        return None
    condition, then, otherwise = last.inputs
    for chosen, other in ((then, otherwise), (otherwise, then)):
        if parts := _from_a_cast(flow, chosen):
            is_alone = all(other not in part.outputs for part in parts)
            inputs = [parts[0].inputs[0], condition]
            return compound(CHOSEN_CAST, [*parts, last], inputs, is_then=chosen is then) if is_alone else None
    return None


def cast_only_the_chosen(flow: Flow, steps: Sequence[Step]) -> list[Step]:
    return [_choice(flow, step) or step for step in steps]
