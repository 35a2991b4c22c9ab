"""Times each kernel's candidates on this adapter, checks their results, and keeps the winners."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..compiler.kernel import Dispatch
from ..compiler.target import MatrixShape
from ..errors import AdapterError, GpuFault, one_line
from ..gpu.calibration import calibration
from ..gpu.runner import Piece
from ..gpu.timing import time_sustained
from ..gpu.trials import Trials
from ..runtime.gpu_island import GpuIsland
from .running import Feed, Subject, Track, adapter_name, as_session, quietly, settled_run

_SECONDS_FOR_A_KERNEL = 0.05
_LEAST_GAIN = 0.03  # less is noise


@dataclass(frozen=True)
class TunedKernel:
    kernel: str
    dispatches: int  # in a run
    candidates: int
    default: str
    default_seconds: float  # of all its dispatches
    winner: str
    winner_seconds: float
    wrong: list[str]  # the candidates whose results differed from the default's


@dataclass(frozen=True)
class Tuning:
    model: str
    adapter: str | None
    kernels: list[TunedKernel]  # the largest gain first
    default_seconds: float
    winner_seconds: float
    folder: str
    unsaved: str | None  # why the winners could not be kept


@dataclass
class _Job:
    island: GpuIsland
    piece: Piece
    index: int
    candidates: list[Dispatch]
    name: str


@dataclass
class _Contest:
    """Among configurations, for all the kernels that share an entry of the cache."""

    default: Dispatch
    dispatches: int = 0
    seconds: dict[tuple, list[float]] = field(default_factory=lambda: defaultdict(list))
    wrong: set[tuple] = field(default_factory=set)

    def totals(self) -> dict[tuple, float]:
        complete = (config for config, times in self.seconds.items() if len(times) == self.dispatches)
        return {config: sum(self.seconds[config]) for config in complete if config not in self.wrong}

    @property
    def winner(self) -> tuple:
        totals, default = self.totals(), self.default.config
        best = min(totals, key=totals.__getitem__)
        return best if totals[best] < (1 - _LEAST_GAIN) * totals[default] else default

    def summary(self) -> TunedKernel:
        totals, default, winner = self.totals(), self.default.config, self.winner
        return TunedKernel(
            self.default.kernel.configured(winner).variant, self.dispatches, len(self.seconds), describe(default),
            totals[default], describe(winner), totals[winner], sorted(map(describe, self.wrong)),
        )  # fmt: skip


def describe(config: tuple) -> str:
    """Its fields that are set, but for the matrix units' shape, which is the adapter's."""
    fields = config._asdict().items()  # type: ignore[attr-defined]
    shown = ((name, value) for name, value in fields if value and not isinstance(value, MatrixShape))
    return ", ".join(name if value is True or isinstance(value, tuple) else f"{name}={value}" for name, value in shown)


def _jobs(island: GpuIsland, piece: Piece) -> Iterator[_Job]:
    for index, dispatch in enumerate(piece.plan.dispatches):
        candidates = piece.plan.candidates(index)
        if dispatch.kernel.destination and len(candidates) > 1:
            yield _Job(island, piece, index, candidates, piece.plan.tuning_name(index))


def _hold_contests(jobs: Sequence[_Job], progress: Track) -> dict[str, _Contest]:
    @functools.cache
    def trials(island: GpuIsland) -> Trials:
        piece, device = next(job.piece for job in jobs if job.island is island), island.device
        time_sustained(island.runner, piece, calibration(device).tick)  # to raise the GPU's clock
        return Trials(island.runner, piece)

    contests: dict[str, _Contest] = {}
    measured: dict[tuple[str, str], tuple[list[float], list[bool]]] = {}  # a model repeats its layers
    for job in jobs:
        job.island.device.compile(job.candidates)
    for job in progress(jobs, "Timing kernels"):
        island, index, candidates, name = job.island, job.index, job.candidates, job.name
        if (key := (name, candidates[0].source)) not in measured:
            are_right, tick = trials(island).check(index, candidates), calibration(island.device).tick
            measured[key] = trials(island).time(index, candidates, tick, _SECONDS_FOR_A_KERNEL), are_right
        contest = contests.setdefault(name, _Contest(candidates[0]))
        contest.dispatches += 1
        for candidate, seconds, is_right in zip(candidates, *measured[key]):
            contest.seconds[candidate.config].append(seconds)
            contest.wrong |= set() if is_right else {candidate.config}
    return contests


def tune(
    model: Subject,
    feed: Feed,
    *,
    outputs: Sequence[str] | None = None,
    placement: str = "all",
    adapter: int | str | None = None,
    progress: Track = quietly,
) -> Tuning:
    """Sessions that are opened afterwards use the winners, for inputs of about these sizes."""
    engine, steps, request = settled_run(as_session(model, placement, adapter), feed, outputs)
    if not engine.device or not any(step.run for step in steps):
        reason = engine.cpu_reason.text if engine.cpu_reason else "no node ran on the GPU; `explain` says why"
        raise AdapterError(f"there is nothing to tune: {reason}")
    jobs: list[_Job] = []
    for step in steps:
        if step.run:
            # A twin with memory of its own, so that the session can go on running meanwhile.
            island = GpuIsland(engine.setting, step.island, engine.device)
            inputs = {str(value.name): request.values[value] for value in step.island.inputs}
            jobs += _jobs(island, island.prepare(inputs).pieces[0])
    try:
        contests = _hold_contests(jobs, progress)
    except GpuFault as fault:
        raise AdapterError(f"the GPU failed while kernels were timed: {fault}") from fault
    winners, unsaved = engine.device.winners(), None
    try:
        for name, contest in contests.items():
            winners.put(name, None if contest.winner == contest.default.config else contest.winner)
    except OSError as error:
        unsaved = one_line(error)
    kernels = sorted((c.summary() for c in contests.values()), key=lambda k: k.winner_seconds - k.default_seconds)
    before, after = sum(k.default_seconds for k in kernels), sum(k.winner_seconds for k in kernels)
    return Tuning(engine.graph.label, adapter_name(engine), kernels, before, after, str(winners.folder), unsaved)
