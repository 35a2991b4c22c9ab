"""The report of `compare`."""

import math
from collections.abc import Sequence

from ..tools.compare.comparison import Comparison
from ..tools.compare.drift import Drift, Gap
from ..tools.compare.verdict import BadElement, Check
from . import accuracy_view, text
from .report import Chart, Column, Fact, Report, Table


def _element(bad: BadElement | None) -> str:
    if bad is None:
        return "the shape or the type differs"
    context = {"input": bad.input, "scale": bad.scale, "zero point": bad.zero_point}
    known = "".join(f", {name} {value:.9g}" for name, value in context.items() if value is not None)
    return f"{list(bad.index)} is {bad.ours:.9g}, not {bad.expected:.9g}{known}"


def _checks(checks: Sequence[Check]) -> list[Table]:
    names = [Column("node"), Column("kernel"), Column("must be")]
    largest = Column("steps or ULP", text.count)
    failed = Table(
        "Failed kernels",
        [*names, Column("bad elements", text.count), largest, Column("first bad element")],
        [(c.node, c.kernel, c.rule, c.failures, c.largest, _element(c.first_bad)) for c in checks if not c.passed],
    )
    passed = Table(
        "Kernels that passed",
        [*names, Column("elements", text.count), Column("mismatches", text.count), largest],
        [(c.node, c.kernel, c.rule, c.elements, c.mismatches, c.largest) for c in checks if c.passed],
        "Each on the oracle's own inputs.",
        in_terminal=any(check.mismatches and check.passed for check in checks),
    )
    return [failed, passed]


def _figures(gap: Gap | None) -> tuple[float | None, ...]:
    return (gap.sqnr, gap.differing, gap.largest) if gap else (None,) * 3


def _worst(row: Drift) -> tuple[bool, float]:
    return not row.is_output, min((gap.sqnr for gap in (row.ours, row.onnxruntime) if gap), default=math.inf)


def _drift(rows: Sequence[Drift]) -> Table:
    columns = [Column("node"), Column("tensor", in_terminal=False)]
    for who in ("qdq_ep", "ORT"):
        columns += [
            Column(f"{who} SQNR", text.decibels),
            Column(f"{who} differs", text.share),
            Column(f"{who} largest", text.number, in_terminal=False),
        ]
    cells = [(r.node, r.tensor, *_figures(r.ours), *_figures(r.onnxruntime)) for r in sorted(rows, key=_worst)]
    caption = "End to end, outputs first. One flipped step cascades, so this is no verdict."
    has_drift = any(gap and gap.differing for row in rows for gap in (row.ours, row.onnxruntime))
    return Table("Drift from the literal graph", columns, cells, caption, has_drift)


def _output(gap: Gap | None) -> str:
    if gap is None:
        return "unavailable"
    differs_in_top1 = gap.differing and gap.same_top1 is not None
    return text.decibels(gap.sqnr) + (f", same top-1 in {gap.same_top1:.0%} of rows" if differs_in_top1 else "")


def outputs(result: Comparison) -> list[Fact]:
    return [
        Fact(f"{row.tensor} against the literal graph", f"qdq_ep {_output(row.ours)}; ORT {_output(row.onnxruntime)}")
        for row in result.drift
        if row.is_output
    ]


def headline(result: Comparison) -> str:
    total, failed = text.plural(len(result.checks), "check"), sum(not check.passed for check in result.checks)
    if failed:
        return f"FAILED: {failed:,} of {total}, first at {result.checks[0].node}"
    return (
        f"PASSED: {total} of kernels against onnxruntime" if result.checks else "Nothing ran on the GPU to be checked"
    )


def report(result: Comparison) -> Report:
    accuracy = accuracy_view.report(result.accuracy)
    series = {
        "qdq_ep": [row.ours and row.ours.sqnr for row in result.drift],
        "optimized onnxruntime": [row.onnxruntime and row.onnxruntime.sqnr for row in result.drift],
    }
    curves = result.drift and {"names": [row.node for row in result.drift], "series": series}
    notes = []
    if result.by_reference:
        notes.append(f"onnx.reference stood in as the oracle for {text.some(result.by_reference, 5)}.")
    if result.onnxruntime_error:
        notes.append(f"onnxruntime alone cannot run this model: {result.onnxruntime_error}")
    failed, passed = _checks(result.checks)
    first_bad = [] if result.passed else [Fact("First bad element", _element(result.checks[0].first_bad))]
    return Report(
        headline(result),
        result.model,
        result.passed if result.checks else None,
        [*first_bad, Fact("Adapter", result.adapter or "none in use"), *outputs(result), *accuracy.facts],
        [*accuracy.charts, Chart("curves", "Drift along the graph", "SQNR against the literal graph.", curves)],
        [failed, *accuracy.tables, _drift(result.drift), passed],
        notes,
        accuracy.code,
    )
