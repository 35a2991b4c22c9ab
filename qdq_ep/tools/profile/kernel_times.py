"""The time of each piece of work inside one island: GPU dispatches and transfers, or onnxruntime's nodes."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ... import dtypes
from ...compiler.buffers import Temporary
from ...compiler.dims import Symbols
from ...compiler.program import Output, Program
from ...cpu.island import CpuIsland
from ...cpu.saturation import may_saturate
from ...gpu.calibration import calibration
from ...gpu.device import Device
from ...gpu.runner import Piece, Runner
from ...gpu.timing import time_dispatches
from ...graph.graph import Graph
from ...graph.partition import Island
from ...lowering.island import Lowering
from ...ops.registry import OPS, Work
from ...ort.options import safe_options
from ..running import LONE_QDQ, main_node
from ..stopwatch import Spread, repeat

WARM_UP = 2  # runs

_ORT_SUFFIX = re.compile(r"(_token_\d+|_nchwc|_quant|/duplicated)+$")


@dataclass(frozen=True)
class KernelProfile:
    """A dispatch on the GPU, or a node of onnxruntime's optimized graph."""

    node: str  # the one that does the main work
    op_type: str
    nodes: tuple[str, ...]
    provider: str
    kernel: str
    island: int
    seconds: Spread
    qdq: str | None  # "lone" if it only quantizes or dequantizes, "fused" if it does so beside other work
    # The rest are known on the GPU only.
    bytes: int | None = None
    operations: int | None = None
    integer: bool = False  # whether the operations are 8-bit
    bytes_per_second: float | None = None
    operations_per_second: float | None = None
    bound: str | None = None  # "memory" or "compute": the ceiling that leaves it less room
    share_of_ceiling: float | None = None
    on_matrix_units: bool = False


def _qdq_role(op_types: Sequence[str]) -> str | None:
    """By name alone, since onnxruntime's profile gives no domain."""
    if not any(name in op_types and op.work & (Work.QUANTIZES | Work.DEQUANTIZES) for (_, name), op in OPS.items()):
        return None
    return "lone" if all(op_type in LONE_QDQ for op_type in op_types) else "fused"


def gpu_kernels(
    lowering: Lowering, runner: Runner, pieces: Sequence[Piece], island: int, runs: int
) -> list[KernelProfile]:
    """A kernel that runs once for each piece of a batch gets one entry, with their sum."""
    samples: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(runs))
    work: dict[tuple, np.ndarray] = defaultdict(lambda: np.zeros(2, np.int64))
    for piece in pieces:
        times = time_dispatches(runner, piece, calibration(runner.device).tick, WARM_UP + runs)[WARM_UP:]
        for position, dispatch in enumerate(piece.plan.dispatches):
            key = (
                position,
                dispatch.variant,
                dispatch.kernel.origins,
                dispatch.kernel.spec.is_integer,
                dispatch.on_matrix_units,
            )
            samples[key] += times[:, position]
            work[key] += piece.plan.traffic(dispatch), piece.plan.size(dispatch.kernel.operations)
    graph = lowering.setting.graph
    stands_for: dict[Hashable, Sequence[ir.Node]] = {step.node: step.stands_for for step in lowering.steps}
    ceilings, found, name, op_type = calibration(runner.device), [], "", ""
    # Backwards, so that a preparing kernel, which has no node of its own, takes the node of the kernel after it.
    for key, times in reversed(samples.items()):
        _, kernel, origins, integer, on_units = key
        nodes = sorted({node for origin in origins for node in stands_for[origin]}, key=graph.position.__getitem__)
        if nodes:
            main = main_node(nodes)
            name, op_type = graph.names[main], main.op_type
        seconds = Spread.of(times)
        nbytes, operations = work[key].tolist()
        elapsed = max(seconds.median, 1e-9)
        fastest = {"memory": nbytes / ceilings.memory_bytes}
        if operations:
            rate = ceilings.matrix_operations(integer) if on_units else None
            fastest["compute"] = operations / (
                rate or (ceilings.integer_operations if integer else ceilings.float_operations)
            )
        bound = max(fastest, key=fastest.__getitem__)
        found.append(
            KernelProfile(
                name,
                op_type,
                tuple(dict.fromkeys(graph.names[node] for node in nodes)),
                "wgpu",
                kernel,
                island,
                seconds,
                _qdq_role([node.op_type for node in nodes] or [op_type]),
                nbytes,
                operations,
                integer,
                nbytes / elapsed,
                operations / elapsed or None,
                bound,
                fastest[bound] / elapsed,
                on_units,
            )
        )
    return found[::-1]


def upload_seconds(runner: Runner, pieces: Sequence[Piece], runs: int) -> float:
    """Until the inputs lie in GPU memory, less the wait on an idle queue, which a run pays only for its readback."""

    def upload(staged: Sequence[Piece]) -> None:
        with runner.device.exclusive:
            for piece in staged:
                runner.stage(piece)
            runner.device.wait()

    busy, idle = (np.median(repeat(partial(upload, staged), runs)) for staged in (pieces, ()))
    return max(float(busy - idle), 0)


def readback_seconds(device: Device, nbytes: int, runs: int) -> float:
    """A run that computes nothing, and reads back as much."""
    output = Output(Temporary(nbytes), dtypes.of(np.dtype(np.uint8)), (nbytes,))
    plan = Program(Symbols(), [], {"y": output}, device.target).plan([])
    assert plan
    runner = Runner(device)
    return float(np.median(repeat(lambda: runner.run([Piece(plan, {})]), WARM_UP + runs)[WARM_UP:]))


def _ort_events(graph: Graph, island: Island, values: Mapping[ir.Value, Any], runs: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        options = safe_options(None, may_saturate(graph))
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "island"))
        profiled = CpuIsland(graph, island.nodes, island.outputs, options, threaded=True)
        for _ in range(runs):
            profiled.run({value: values[value] for value in island.inputs})
        traces = [json.loads(Path(session.end_profiling()).read_bytes(), strict=False) for session in profiled.sessions]
    return [event for trace in traces for event in trace if event["name"].endswith("_kernel_time")]


def cpu_kernels(
    graph: Graph, island: Island, values: Mapping[ir.Value, Any], index: int, runs: int
) -> list[KernelProfile]:
    """onnxruntime names a fused node after one of the nodes or tensors that it replaces. Others keep its own name."""
    given = {str(value.name): node for node in island.nodes for value in node.outputs}
    given |= {node.name: node for node in island.nodes if node.name}
    samples = defaultdict(list)
    for event in _ort_events(graph, island, values, WARM_UP + runs):
        samples[event["name"].removesuffix("_kernel_time"), event["args"]["op_name"]].append(event["dur"] * 1e-6)
    found = []
    for (name, kernel), times in samples.items():
        node = given.get(name) or given.get(_ORT_SUFFIX.sub("", name))
        name, op_type = (graph.names[node], node.op_type) if node else (name, kernel)
        seconds = Spread.of(times[WARM_UP:] or times)
        found.append(KernelProfile(name, op_type, (name,), "cpu", kernel, index, seconds, _qdq_role([kernel])))
    return found
