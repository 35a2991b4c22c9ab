"""Tells the three MatMulNBits that make queries, keys and values of each other, so that one kernel can serve all."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from .steps import Step

_PRODUCT = "com.microsoft", "MatMulNBits"


def mark_projections(steps: Sequence[Step]) -> list[Step]:
    by_input: dict[ir.Value | None, list[Step]] = defaultdict(list)
    for step in steps:
        if step.op == _PRODUCT and not any(step.inputs[4:]):  # its other inputs are weights
            by_input[step.inputs[0]].append(step)
    trios = {step: tuple(found) for found in by_input.values() if len(found) == 3 for step in found}
    return [
        replace(step, attributes=step.attributes | {"trio": trios[step], "place": trios[step].index(step)})
        if step in trios
        else step
        for step in steps
    ]
