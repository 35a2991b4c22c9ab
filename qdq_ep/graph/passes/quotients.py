"""Marks the divisions whose result is rounded to a whole number. A GPU's 6 / 3 may be just under 2."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ... import dtypes
from ..graph import Graph, is_op
from .steps import Step

_DIVIDING = ("", "Div"), ("", "Reciprocal")
_ROUNDING = ("Round", "Floor", "Ceil")
_BETWEEN = "Add Sub Mul Div Neg Abs Min Max Clip Where Cast Identity Reshape Squeeze Unsqueeze Transpose Expand".split()
_FARTHEST = 5  # nodes


def _is_rounded(graph: Graph, value: ir.Value) -> bool:
    """In the whole graph, so that a node is computed alike whichever island holds it."""
    values = {value}
    for _ in range(_FARTHEST):
        users = {user for value in values for user in graph.users.get(value, ())}
        casts = (user.outputs[0].dtype for user in users if is_op(user, "Cast", "CastLike"))
        if any(is_op(user, *_ROUNDING) for user in users) or not dtypes.FLOATS.issuperset(casts):
            return True
        values = {user.outputs[0] for user in users if is_op(user, *_BETWEEN)}
    return False


def mark_quotients(graph: Graph, steps: Sequence[Step]) -> list[Step]:
    def is_marked(step: Step) -> bool:
        result = step.outputs[0]
        return step.op in _DIVIDING and result.dtype in dtypes.REALS and _is_rounded(graph, result)

    return [replace(step, attributes={"as_ieee": True}) if is_marked(step) else step for step in steps]
