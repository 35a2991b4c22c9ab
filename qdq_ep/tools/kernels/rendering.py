"""A variant's shader, with no adapter."""

from ...compiler import library
from ...compiler.program import Plan
from ...compiler.target import MatrixShape, Subgroup, Target
from ...cpu.island import Oracle
from ...errors import InputError
from ...graph.graph import Graph
from ...lowering.claims import Claims
from ...lowering.island import Lowering, Setting
from ...lowering.programs import Programs
from .cases import Case, read_cases

_SHAPES = MatrixShape(True, 16, 16, 32, Subgroup(32)), MatrixShape(False, 16, 16, 16, Subgroup(32))
_WITH_MATRIX_UNITS = Target(workgroup_bytes=48 << 10, ieee_half=True, matrix_shapes=_SHAPES)


def plan_of(case: Case) -> Plan:
    """For WebGPU's default limits; or for NVIDIA's matrix units, if the case is about those."""
    model, feed = case.build()
    graph = Graph(model)
    oracle = Oracle(graph)
    graph.fold_constants(oracle, keep_weights=True)
    claims = Claims(graph, "all")
    (island,) = claims.islands()
    target = _WITH_MATRIX_UNITS if case.needs_matrix_units else Target()
    return Programs(Lowering(Setting(graph, oracle, claims.on_host), island, target)).plan(feed).plan


def wgsl_of(variant: str) -> str:
    """As it is rendered for the first test case that runs it."""
    cases = (case for package in library.packages() for case in read_cases(library.ROOT / package / "test.json"))
    case = next((case for case in cases if variant in case.kernels), None)
    if case is None:
        raise InputError(f"there is no kernel {variant!r}; `qdq-ep kernels` lists them, as package.variant")
    return next(dispatch.source for dispatch in plan_of(case).dispatches if dispatch.variant == variant)
