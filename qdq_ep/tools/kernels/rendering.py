"""A variant's shader, with no adapter."""

from ...compiler import library
from ...compiler.program import Plan
from ...compiler.target import Target
from ...cpu.island import Oracle
from ...errors import InputError
from ...graph.graph import Graph
from ...lowering.claims import Claims
from ...lowering.island import Lowering, Setting
from ...lowering.programs import Programs
from .cases import Case, read_cases


def plan_of(case: Case) -> Plan:
    """For WebGPU's default limits."""
    model, feed = case.build()
    graph = Graph(model)
    oracle = Oracle(graph)
    graph.fold_constants(oracle, keep_weights=True)
    claims = Claims(graph, "all")
    (island,) = claims.islands()
    return Programs(Lowering(Setting(graph, oracle, claims.on_host), island, Target())).plan(feed).plan


def wgsl_of(variant: str) -> str:
    """As it is rendered for the first test case that runs it."""
    cases = (case for package in library.packages() for case in read_cases(library.ROOT / package / "test.json"))
    case = next((case for case in cases if variant in case.kernels), None)
    if case is None:
        raise InputError(f"there is no kernel {variant!r}; `qdq-ep kernels` lists them, as package.variant")
    return next(dispatch.source for dispatch in plan_of(case).dispatches if dispatch.variant == variant)
