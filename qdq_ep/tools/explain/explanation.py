"""Where a model ran and why: its islands, its refusals by cause, and the bytes that cross between providers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ...errors import Cause
from ...runtime.engine import Engine, Executed
from ...runtime.explain import NodeRecord
from ...runtime.explain import explain as node_records
from ..running import Feed, Subject, adapter_name, as_session, settled_run
from .remedies import remedy


@dataclass(frozen=True)
class IslandSummary:
    index: int
    provider: str  # "wgpu" or "cpu"
    nodes: list[str]
    op_types: dict[str, int]  # most frequent first
    dispatches: int
    causes: list[str]  # why it is on the CPU


@dataclass(frozen=True)
class Refusal:
    cause: str
    remedy: str
    nodes: list[str]
    op_types: list[str]
    is_consequence: bool  # of another refusal
    splits: list[tuple[int, int]]  # the pairs of GPU islands that it keeps apart


@dataclass(frozen=True)
class Crossing:
    """A tensor that enters or leaves a GPU island."""

    tensor: str
    node: str | None  # its producer; None for an input of the model
    direction: str  # "upload" or "readback"
    island: int
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Explanation:
    model: str
    adapter: str | None
    placement: str
    islands: list[IslandSummary]
    refusals: list[Refusal]  # worst first
    crossings: list[Crossing]  # largest first
    nodes: list[NodeRecord]

    @property
    def blocking(self) -> list[NodeRecord]:
        """An input that is quantized as part of its upload holds nothing up."""
        return [record for record in self.nodes if record.provider == "cpu" and record.code is not Cause.FEWER_BYTES]


def _refusals(records: Sequence[NodeRecord], steps: Sequence[Executed]) -> list[Refusal]:
    by_cause = defaultdict(list)
    for record in records:
        if record.provider == "cpu":
            by_cause[str(record.reason), record.code].append(record)
    on_gpu = [index for index, step in enumerate(steps) if step.run]
    gaps = {between: pair for pair in zip(on_gpu, on_gpu[1:]) for between in range(pair[0] + 1, pair[1])}
    refusals = []
    for (cause, code), group in by_cause.items():
        advice, is_consequence = remedy(code)
        splits = sorted({gaps[record.island] for record in group if record.island in gaps and not is_consequence})
        op_types = sorted({record.op_type for record in group})
        refusals.append(Refusal(cause, advice, [record.name for record in group], op_types, is_consequence, splits))
    return sorted(refusals, key=lambda refusal: (refusal.is_consequence, -len(refusal.splits), -len(refusal.nodes)))


def _islands(records: Sequence[NodeRecord], steps: Sequence[Executed]) -> list[IslandSummary]:
    members = defaultdict(list)
    for record in records:
        members[record.island].append(record)
    summaries = []
    for index, step in enumerate(steps):
        causes = {str(record.reason): record.code for record in members[index] if record.provider == "cpu"}
        summaries.append(
            IslandSummary(
                index,
                "wgpu" if step.run else "cpu",
                [record.name for record in members[index]],
                dict(Counter(record.op_type for record in members[index]).most_common()),
                len(step.run.dispatches) if step.run else 0,
                [cause for cause, code in causes.items() if not remedy(code).is_consequence] or [*causes],
            )
        )
    return summaries


def crossings(engine: Engine, steps: Sequence[Executed], values: Mapping[ir.Value, Any]) -> list[Crossing]:
    """What a kernel never reads, such as a tensor that only gives its shape, does not cross."""
    found = []
    for index, step in enumerate(steps):
        if not step.run:
            continue
        program, plans = step.run.traced.program, [piece.plan for piece in step.run.pieces]
        for direction, edge in (("upload", step.island.inputs), ("readback", step.island.outputs)):
            crossing = program.inputs if direction == "upload" else program.outputs
            for value in edge:
                if (name := str(value.name)) in crossing:
                    array, producer = values[value], value.producer()
                    buffers = [
                        plan.program.inputs[name] if direction == "upload" else plan.program.outputs[name].buffer
                        for plan in plans
                    ]
                    nbytes = sum(plan.size(buffer.nbytes) for plan, buffer in zip(plans, buffers))
                    node = engine.graph.names[producer] if producer else None
                    found.append(Crossing(name, node, direction, index, array.dtype.name, array.shape, nbytes))
    return sorted(found, key=lambda crossing: -crossing.bytes)


def explain(
    model: Subject,
    feed: Feed,
    *,
    outputs: Sequence[str] | None = None,
    placement: str = "auto",
    adapter: int | str | None = None,
) -> Explanation:
    """It runs the model on `feed`, since shapes choose the kernels, and under `auto` the provider too."""
    engine, steps, request = settled_run(as_session(model, placement, adapter), feed, outputs)
    records = node_records(engine)
    return Explanation(
        engine.graph.label,
        adapter_name(engine),
        engine.settings.placement,
        _islands(records, steps),
        _refusals(records, steps),
        crossings(engine, steps, request.values),
        records,
    )
