"""The GPU time of the packages' benchmarks, in their default configurations or in all."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ...compiler import library
from ...errors import AdapterError, InputError
from ...gpu.calibration import calibration
from ...gpu.runner import Piece, Runner
from ...gpu.timing import time_sustained
from ...graph.graph import Graph
from ...runtime.engine import Engine
from ...runtime.settings import Settings
from ..tune import describe
from .cases import Case, read_cases


@dataclass(frozen=True)
class KernelTiming:
    package: str
    case: str
    kernel: str
    configuration: str
    seconds: float
    bytes_per_second: float
    share_of_copy: float  # of a copy kernel's bytes per second, in the same process
    operations_per_second: float


def _time(package: str, case: Case, runner: Runner, piece: Piece, indices: list[int]) -> KernelTiming:
    plan, measured = piece.plan, calibration(runner.device)
    dispatches = [plan.dispatches[index] for index in indices]
    seconds = float(time_sustained(runner, piece, measured.tick)[indices].sum())
    rate = sum(map(plan.traffic, dispatches)) / seconds
    operations = sum(plan.size(dispatch.kernel.operations) for dispatch in dispatches) / seconds
    variant, config = dispatches[-1].variant, describe(dispatches[-1].config)
    return KernelTiming(package, case.name, variant, config, seconds, rate, rate / measured.memory_bytes, operations)


def _time_case(package: str, case: Case, adapter: int | str | None, candidates: bool) -> Iterator[KernelTiming]:
    """Times the kernels that the case names, and not the changes of layout around them. It is traced once."""
    model, feed = case.build()
    engine = Engine(Graph(model), Settings("all", adapter))
    if engine.cpu_reason:
        raise AdapterError(f"kernels cannot be timed: {engine.cpu_reason.text}")
    (island,) = map(engine.gpu_island, engine.islands)
    (plan, inputs), *_ = island.prepare(feed, whole=True).pieces
    indices = [index for index, dispatch in enumerate(plan.dispatches) if dispatch.variant in case.kernels]
    for dispatch in plan.candidates(indices[-1])[: None if candidates else 1]:
        yield _time(package, case, island.runner, Piece(plan.using(indices[-1], dispatch), inputs), indices)


def bench_kernels(
    adapter: int | str | None = None, package: str | None = None, candidates: bool = False,
    progress: Callable[[list], Iterable] = iter,
) -> list[KernelTiming]:  # fmt: skip
    """With `candidates`, a row for each configuration of a case's last kernel, the default first."""
    if package is not None and package not in library.packages():
        raise InputError(f"there is no kernel package {package!r}; there are {', '.join(library.packages())}")
    packages = [package] if package else library.packages()
    cases = [(name, case) for name in packages for case in read_cases(library.ROOT / name / "bench.json")]
    return [timing for name, case in progress(cases) for timing in _time_case(name, case, adapter, candidates)]
