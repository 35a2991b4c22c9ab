"""Keeps the inside of a float16 norm or Softmax in float32 where the model spells it out.

The square of 256 overflows float16, and a sum near 1 loses its small terms.
"""

from collections.abc import Sequence

import onnx_ir as ir

from .steps import OURS, Flow, Step, compound

WIDE_NORM, WIDE_SOFTMAX = (OURS, "WideNorm"), (OURS, "WideSoftmax")
_ROOT_OF_MEAN = ("Sqrt", "Add", "ReduceMean")


def _norm_ending_in(flow: Flow, last: Step) -> Step | None:
    """x / Sqrt(ReduceMean(x * x) + epsilon), or x times the reciprocal of that root."""
    if last.op not in (("", "Div"), ("", "Mul")):
        return None
    x, value = last.inputs
    parts = [last]
    if last.op[1] == "Mul":
        if not (inverse := flow.private(value, "Reciprocal", "Div")):
            return None
        parts, value = [inverse, last], inverse.inputs[-1]
    for op_type in _ROOT_OF_MEAN:
        if not (step := flow.private(value, op_type)):
            return None
        parts, value = [step, *parts], step.inputs[0]
    square = flow.private(value, "Pow", "Mul")
    return compound(WIDE_NORM, [square, *parts], [x]) if square and square.inputs[0] is x else None


def _softmax_ending_in(flow: Flow, last: Step) -> Step | None:
    """Exp(x) / ReduceSum(Exp(x)), or x - Log(ReduceSum(Exp(x)))."""
    logarithm = flow.private(last.inputs[1], "Log") if last.op == ("", "Sub") else None
    if not logarithm and last.op != ("", "Div"):
        return None
    total = flow.private(logarithm.inputs[0] if logarithm else last.inputs[1], "ReduceSum")
    powers = total and flow.private(total.inputs[0], "Exp", readers=1 if logarithm else 2)
    if not total or not powers or last.inputs[0] is not (powers.inputs if logarithm else powers.outputs)[0]:
        return None
    return compound(WIDE_SOFTMAX, [powers, total, *filter(None, [logarithm]), last], powers.inputs)


def widen_norms(flow: Flow, steps: Sequence[Step]) -> list[Step]:
    def widened(step: Step) -> Step | None:
        is_half = step.outputs[0].dtype == ir.DataType.FLOAT16
        return _norm_ending_in(flow, step) or _softmax_ending_in(flow, step) if is_half else None

    return [widened(step) or step for step in steps]
