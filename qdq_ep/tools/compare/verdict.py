"""The verdict: each stage of each kernel on the oracle's own inputs, and each fused kernel against its stages.

End to end, one flipped step cascades, so distance there proves nothing.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ... import dtypes
from ...cpu.island import CpuIsland
from ...cpu.reference import spread
from ...graph.graph import Graph, attributes, is_op
from ...graph.partition import Island
from ...graph.passes.steps import Step
from ...graph.passes.tables import LOOKUP
from ...lowering.traced import Traced
from ...ops.registry import Work, does, is_exact
from ...runtime.engine import Engine, Executed, Request
from ...runtime.explain import kernels_of
from ...runtime.feeds import check_feed
from ...runtime.gpu_island import GpuIsland
from ..running import main_node
from . import bounds
from .units import Kernel, kernels

EXACT = "bit-exact"
ONE_STEP = "one step, near a tie"
BOUNDED = "within its terms' bound"
STAGED = "equal to its stages"

_OPERATOR_TIES = 0.01  # the share of a QLinearConv's or QLinearMatMul's results that may be a step off

type Progress = Callable[[list[Any]], Iterable[Any]]


@dataclass(frozen=True)
class BadElement:
    index: tuple[int, ...]
    ours: float
    expected: float
    # Of the Q or DQ that ends the unit, at this element.
    input: float | None = None
    scale: float | None = None
    zero_point: float | None = None


@dataclass(frozen=True)
class Check:
    node: str  # the one that does the unit's main work
    op_type: str
    nodes: tuple[str, ...]
    kernel: str
    rule: str
    elements: int
    mismatches: int  # elements that differ at all
    failures: int  # elements that differ by more than the rule allows
    largest: float  # difference, in steps for integers and ULP for floats
    first_bad: BadElement | None
    unit: Island = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        return not self.failures


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    literal: dict[ir.Value, Any]  # the oracle's values: inputs, outputs, and what each checked unit reads and makes
    ours: dict[ir.Value, Any]  # end to end: the outputs, and every value that lies in memory between our kernels
    by_reference: list[str]  # nodes for which onnx.reference stood in as the oracle

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def distance(ours: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """In steps, or in representable values. NaN equals NaN, and the two zeros are one apart."""
    if ours.dtype.name.startswith(("int", "uint", "bool")):
        return np.abs(ours.astype(np.int64) - expected.astype(np.int64))
    sign = 1 << (dtypes.of(ours.dtype).bitwidth - 1)
    bits = [np.asarray(array).view(f"u{array.itemsize}").astype(np.int64) for array in (ours, expected)]
    left, right = (np.where(code & sign, sign - 1 - code, code) for code in bits)
    return np.where(np.isnan(ours) & np.isnan(expected), 0, np.abs(left - right))


def _allowed(
    graph: Graph, step: Step, output: ir.Value, rule: str, literal: bounds.Values, ours: np.ndarray, apart: np.ndarray
) -> np.ndarray:
    """Which of the differing elements the rule lets pass."""
    last = step.node
    if rule == STAGED:
        return np.zeros(apart.shape, bool)
    expected = literal[output]
    if rule == BOUNDED and output.dtype in dtypes.FLOATS:
        bound = bounds.float_bound(graph, step, output, literal)
        return np.abs(ours.astype(np.float64) - expected.astype(np.float64)) <= bound
    if rule == ONE_STEP and is_op(last, "QuantizeLinear") and last.outputs[0].dtype in dtypes.QUANTIZED_INTEGERS:
        return (apart <= 1) & bounds.near_tie(graph, last, literal)
    if rule == ONE_STEP:
        is_product = does(last, Work.MULTIPLIES)
        return (apart <= 1) & (not is_product or np.count_nonzero(apart) <= 1 + _OPERATOR_TIES * apart.size)
    if rule == EXACT and last.outputs[0].dtype in dtypes.FLOATS and not is_op(last, "DequantizeLinear"):
        # Float glue may flush subnormals, and lose the sign of a zero.
        return np.abs(ours.astype(np.float64) - expected.astype(np.float64)) < 2 * np.finfo(np.float32).smallest_normal
    return np.zeros(apart.shape, bool)


def _first_bad(
    graph: Graph, last: ir.Node, literal: bounds.Values, ours: np.ndarray, expected: np.ndarray, bad: np.ndarray
) -> BadElement:
    index = tuple(map(int, np.unravel_index(np.argmax(bad), bad.shape)))
    context = []
    if literal and is_op(last, "QuantizeLinear", "DequantizeLinear"):
        x, *parameters = bounds.operands(graph, last, literal)
        context = [x, *(spread(x, array, attributes(last)) for array in parameters if array is not None)]
    return BadElement(index, *(float(array[index]) for array in (ours, expected, *context)))


class _Judge:
    """Of one island."""

    def __init__(self, engine: Engine, step: Executed) -> None:
        assert step.run
        self._engine, self._graph, self.island = engine, engine.graph, step.island
        self._traced: Traced = step.run.traced
        self._kernel_names = kernels_of(engine, step, step.run)
        lowering = engine.gpu_island(step.island).programs.lowering
        self.kernels, self._compounds = kernels(lowering, self._traced), lowering.compounds

    def last_step(self, unit: Island) -> Step:
        return self._compounds.get(unit.nodes[-1]) or Step.of(unit.nodes[-1])

    def _work(self, unit: Island) -> list[ir.Node]:
        kept = (node for node in unit.nodes if node not in self._traced.on_host)
        return [node for node in kept if not is_op(node, "QuantizeLinear", "DequantizeLinear")]

    def _open(self, island: Island) -> GpuIsland:
        """Each node takes the way that it took in the real run, on the host or in the same variant of a kernel."""
        engine, traced, given = self._engine, self._traced, set(island.inputs)
        assert engine.device
        may_be_on_host = (node for node in island.nodes if node in engine.setting.on_host)
        on_host = {node for node in may_be_on_host if node in traced.on_host or given.isdisjoint(node.inputs)}
        opened = GpuIsland(replace(engine.setting, on_host=on_host, memory={}), island, engine.device)
        opened.programs.lowering.stated |= {v: traced.static[v.name] for v in given if v.name in traced.static}
        return opened

    @staticmethod
    def _run(opened: GpuIsland, values: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
        results = opened.run(opened.prepare({str(v.name): values[v] for v in opened.island.inputs}, whole=True))
        return {value: results[str(value.name)] for value in opened.island.outputs}

    def tapped(self, values: Mapping[ir.Value, Any]) -> dict[ir.Value, Any]:
        """The island as it really runs, with every kernel's results read back."""
        edges = (v for kernel in self.kernels for v in kernel.whole.outputs)
        taps = tuple(
            value for value in dict.fromkeys([*edges, *self.island.outputs]) if value not in self.island.inputs
        )
        return self._run(self._open(Island(True, self.island.nodes, self.island.inputs, taps)), values)

    def check(self, kernel: Kernel, literal: Mapping[ir.Value, Any], ours: Mapping[ir.Value, Any]) -> list[Check]:
        checks = []
        # What was never in memory is read only for its shape, so the oracle's value will do.
        staged = {v: ours.get(v, literal[v]) for stage in kernel.stages for v in stage.inputs}
        for stage in kernel.stages:
            opened = self._open(stage)
            step, wanted = self.last_step(stage), literal
            if "parts" in step.attributes and step.outputs[0].dtype in dtypes.FLOATS:
                wanted = {**literal, step.outputs[0]: bounds.in_float32(self._graph, step, literal)}
            exact = step.op == LOOKUP or all(map(is_exact, self._work(stage)))
            rule = EXACT if exact else BOUNDED if stage.outputs[0].dtype in dtypes.FLOATS else ONE_STEP
            checks.append(self.judge(stage, rule, self._run(opened, literal), wanted, wanted))
            staged |= self._run(opened, staged)
        fused = self.judge(kernel.whole, STAGED, ours, staged, {})
        return [*checks, fused] if len(kernel.stages) > 1 or not fused.passed else checks

    def judge(
        self, unit: Island, rule: str, ours: bounds.Values, wanted: bounds.Values, literal: bounds.Values
    ) -> Check:
        graph, last = self._graph, unit.nodes[-1]
        elements = mismatches = failures = largest = 0
        first_bad = None
        for value in unit.outputs:
            result, expected = np.asarray(ours[value]), np.asarray(wanted[value])
            elements += expected.size
            if result.shape != expected.shape or result.dtype != expected.dtype:
                mismatches, failures = mismatches + max(expected.size, 1), failures + max(expected.size, 1)
            elif result.tobytes() != expected.tobytes():
                with np.errstate(all="ignore"):
                    apart = distance(result, expected)
                    bad = (
                        (apart > 0) & ~_allowed(graph, self.last_step(unit), value, rule, literal, result, apart)
                        if apart.any()
                        else apart > 0
                    )
                mismatches, failures = mismatches + int(np.count_nonzero(apart)), failures + int(bad.sum())
                largest = max(largest, int(apart.max()))
                if bad.any() and not first_bad:
                    first_bad = _first_bad(graph, last, literal, result, expected, bad)
        main = main_node(self._work(unit) or [last])
        names = tuple(dict.fromkeys(graph.names[node] for node in unit.nodes))
        kernel = self._kernel_names.get(last, "")
        return Check(
            graph.names[main],
            main.op_type,
            names,
            kernel,
            rule,
            elements,
            mismatches,
            failures,
            largest,
            first_bad,
            unit,
        )


def verify(engine: Engine, feed: Mapping[str, Any], progress: Progress = iter) -> Verdict:
    """`progress` wraps the list of kernels that are to be checked."""
    graph = engine.graph
    outputs = dict(zip(graph.outputs, engine.run(feed)))
    assert engine.latest
    steps = engine.latest.steps
    judges = {step.island: _Judge(engine, step) for step in steps if step.run}

    inputs = check_feed(graph.inputs, feed)
    stages = [(judge, stage) for judge in judges.values() for kernel in judge.kernels for stage in kernel.stages]
    edges = (v for judge, stage in stages for v in (*stage.inputs, *judge.last_step(stage).reads, *stage.outputs))
    wanted = [v for v in dict.fromkeys([*edges, *graph.outputs]) if v not in inputs and not graph.is_constant(v)]
    oracle = CpuIsland(
        graph, graph.ancestors(wanted, lambda value: not graph.is_constant(value)), wanted, threaded=True
    )
    literal = {value: graph.constant(value) for value in graph.outputs} | inputs | dict(zip(wanted, oracle.run(inputs)))

    ours, checks = dict(inputs), []
    request = Request(ours)
    for step in steps:
        if judge := judges.get(step.island):
            tapped = judge.tapped(ours)
            engine.run_island(step.island, request)
            # Reading everything back changes which buffers are reused, and must change nothing else.
            whole = (
                judge.judge(step.island, STAGED, ours, tapped, {}) if step.run and len(step.run.pieces) == 1 else None
            )
            checks += [whole] if whole and not whole.passed else []
            ours |= tapped
        else:
            engine.run_island(step.island, request)
    work = [(judge, kernel) for judge in judges.values() for kernel in judge.kernels]
    for judge, kernel in progress(work):
        checks += judge.check(kernel, literal, ours)
    return Verdict(checks, literal, ours | outputs, [graph.names[node] for node in oracle.reference_nodes])
