"""Where a run's time goes."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError
from ...gpu.calibration import calibration
from ...runtime.engine import Engine, Executed, Request
from ..explain.explanation import crossings
from ..running import Feed, Subject, Track, adapter_name, as_session, quietly, settled_run
from ..stopwatch import WARM_UP_SECONDS, Spread, repeat
from .kernel_times import WARM_UP, KernelProfile, cpu_kernels, gpu_kernels, readback_seconds, upload_seconds

GPU, CPU, UPLOAD, READBACK, HOST, OVERLAP = PARTS = "GPU kernels", "CPU nodes", "upload", "readback", "host", "overlap"


@dataclass(frozen=True)
class Span:
    """A stretch of a typical run: medians, laid end to end."""

    name: str
    part: str
    island: int
    start: float
    seconds: float
    kernel: str | None = None


@dataclass(frozen=True)
class OpTotal:
    op_type: str
    provider: str
    kernels: int
    seconds: float


@dataclass(frozen=True)
class Ceilings:
    """What probe kernels reach on this adapter. An arithmetic ceiling is measured only if some kernel meets it."""

    bytes_per_second: float
    integer_operations_per_second: float | None
    float_operations_per_second: float | None
    integer_matrix_operations_per_second: float | None
    half_matrix_operations_per_second: float | None


@dataclass(frozen=True)
class Profile:
    model: str
    adapter: str | None
    placement: str
    runs: int
    clock: str | None  # "timestamps", or "host" on an adapter without usable timestamps; None with no GPU kernel
    wall: Spread
    parts: dict[str, float]  # seconds; "overlap" is zero or negative
    kernels: list[KernelProfile]  # slowest first
    op_types: list[OpTotal]  # slowest first
    lone_qdq_share: float  # of the time in kernels
    fused_qdq_share: float
    upload_bytes: int
    readback_bytes: int
    weight_bytes: int
    activation_bytes: int
    peak_gpu_bytes: int
    ceilings: Ceilings | None
    timeline: list[Span]

    def chrome_trace(self) -> dict[str, Any]:
        """The timeline as JSON that Perfetto and chrome://tracing open, with a track for each part."""
        tracks = {part: {"pid": 1, "tid": index} for index, part in enumerate(PARTS[:-1], 1)}
        names = [{"ph": "M", "name": "thread_name", "args": {"name": part}} | track for part, track in tracks.items()]
        spans = [
            {"ph": "X", "name": span.name, "cat": span.part, "ts": span.start * 1e6, "dur": span.seconds * 1e6}
            | {"args": {"island": span.island, "kernel": span.kernel}}
            | tracks[span.part]
            for span in self.timeline
        ]
        process = {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": self.model}}
        return {"traceEvents": [process, *names, *spans], "displayTimeUnit": "ms"}


def _time_runs(
    engine: Engine, run: Callable[[], object], steps: Sequence[Executed], request: Request, runs: int, progress: Track
) -> tuple[Spread, list[float]]:
    """Whole runs, and each island's median. They take turns, so that a change in the machine's load touches both."""
    walls, islands = [], []
    for _ in progress(range(WARM_UP + runs), "Timing runs"):
        walls += repeat(run, 1)
        marks = [time.perf_counter()]
        for step in steps:
            engine.run_island(step.island, request)
            marks.append(time.perf_counter())
        islands.append(np.diff(marks))
    return Spread.of(walls[WARM_UP:]), np.median(islands[WARM_UP:], axis=0).tolist()


def _totals(kernels: Sequence[KernelProfile]) -> list[OpTotal]:
    groups = defaultdict(list)
    for kernel in kernels:
        groups[kernel.op_type, kernel.provider].append(kernel.seconds.median)
    return sorted((OpTotal(*key, len(times), sum(times)) for key, times in groups.items()), key=lambda t: -t.seconds)


def _ceilings(engine: Engine, kernels: Sequence[KernelProfile]) -> Ceilings | None:
    if not engine.device or not any(kernel.provider == "wgpu" for kernel in kernels):
        return None
    measured, kinds = calibration(engine.device), {kernel.integer for kernel in kernels if kernel.operations}
    on_units = {kernel.integer for kernel in kernels if kernel.on_matrix_units}
    return Ceilings(
        measured.memory_bytes,
        measured.integer_operations if True in kinds else None,
        measured.float_operations if False in kinds else None,
        measured.matrix_operations(True) if True in on_units else None,
        measured.matrix_operations(False) if False in on_units else None,
    )


class _Timeline:
    def __init__(self) -> None:
        self.spans: list[Span] = []
        self.parts = dict.fromkeys(PARTS, 0.0)
        self._now = 0.0

    def add_island(self, index: int, wall: float, kernels: Sequence[KernelProfile], edges: Mapping[str, float]) -> None:
        """What the island's wall time has beyond its measured parts is the host's; what it lacks, they share."""

        def in_order() -> Iterator[tuple[str, str, float, str | None]]:
            yield HOST, HOST, max(rest, 0), None
            yield UPLOAD, UPLOAD, edges.get(UPLOAD, 0), None
            yield from ((k.node, GPU if k.provider == "wgpu" else CPU, k.seconds.median, k.kernel) for k in kernels)
            yield READBACK, READBACK, edges.get(READBACK, 0), None

        rest = wall - sum(edges.values()) - sum(kernel.seconds.median for kernel in kernels)
        self.parts[OVERLAP] += min(rest, 0)
        for name, part, seconds, kernel in in_order():
            if seconds or kernel:
                self.spans.append(Span(name, part, index, self._now, seconds, kernel))
                self.parts[part] += seconds
                self._now += seconds


def profile(
    model: Subject,
    feed: Feed,
    *,
    outputs: Sequence[str] | None = None,
    placement: str = "all",
    adapter: int | str | None = None,
    runs: int = 20,
    progress: Track = quietly,
) -> Profile:
    """Every figure is the median of `runs` samples after warm-up, taken outside the path of an ordinary run."""
    if runs < 1:
        raise InputError(f"runs is {runs}, but must be at least 1")
    engine, steps, request = settled_run(as_session(model, placement, adapter), feed, outputs)
    values, run = request.values, functools.partial(engine.run, feed, outputs)
    if any(step.run for step in steps) and engine.adapter and not engine.adapter.is_software:
        repeat(run, 1, WARM_UP_SECONDS)
    wall, island_walls = _time_runs(engine, run, steps, request, runs, progress)
    moved: dict[str, list[int]] = {direction: [0] * len(steps) for direction in (UPLOAD, READBACK)}
    for crossing in crossings(engine, steps, values):
        moved[crossing.direction][crossing.island] += crossing.bytes

    timeline, kernels, constants, activations = _Timeline(), [], set(), 0
    for index, step in progress(list(enumerate(steps)), "Timing kernels"):
        edges = {}
        if step.run:
            island = engine.gpu_island(step.island)
            pieces = island.prepare({str(value.name): values[value] for value in step.island.inputs}).pieces
            with island.lock:
                own = gpu_kernels(island.programs.lowering, island.runner, pieces, index, runs)
                edges[UPLOAD] = upload_seconds(island.runner, pieces, runs)
            edges[READBACK] = len(pieces) * readback_seconds(island.device, moved[READBACK][index] // len(pieces), runs)
            constants |= island.runner.memory.constants.buffers
            activations += island.runner.memory.activation_bytes
        else:
            own = cpu_kernels(engine.graph, step.island, values, index, runs)
        timeline.add_island(index, island_walls[index], own, edges)
        kernels += own
    # Checking the feed and handing over the results belong to no island.
    timeline.parts[HOST] += max(wall.median - sum(island_walls), 0)

    in_kernels = sum(kernel.seconds.median for kernel in kernels) or 1
    lone, fused = (sum(k.seconds.median for k in kernels if k.qdq == role) / in_kernels for role in ("lone", "fused"))
    ceilings, weights = _ceilings(engine, kernels), sum(buffer.size for buffer in constants)
    return Profile(
        model=engine.graph.label,
        adapter=adapter_name(engine),
        placement=engine.settings.placement,
        runs=runs,
        clock=("timestamps" if calibration(engine.device).tick else "host") if ceilings and engine.device else None,
        wall=wall,
        parts=timeline.parts,
        kernels=sorted(kernels, key=lambda kernel: -kernel.seconds.median),
        op_types=_totals(kernels),
        lone_qdq_share=lone,
        fused_qdq_share=fused,
        upload_bytes=sum(moved[UPLOAD]),
        readback_bytes=sum(moved[READBACK]),
        weight_bytes=weights,
        activation_bytes=activations,
        peak_gpu_bytes=weights + activations + sum(moved[READBACK]),
        ceilings=ceilings,
        timeline=timeline.spans,
    )
