"""An op is a function from a builder and its inputs to its outputs. Its keywords are its attributes."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from .. import dtypes
from ..compiler.dims import Size, hint
from ..errors import Declined
from ..graph.graph import Graph

ONNX = ("",)
CONTRIB = ("com.microsoft",)
IMPLIED = frozenset({"result_count", "result_type"})  # keywords that the tracer supplies

Check = Callable[[Graph, ir.Node], None]
F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Op:
    lower: Callable[..., Any]
    keywords: frozenset[str]
    required: frozenset[str]  # the attributes that have no default
    types: Collection[ir.DataType]  # of its first input
    check: Check | None  # raises Declined for what can be refused before shapes are known
    known: Collection[int]  # inputs that it takes as arrays on the host, while planning
    quantized: bool  # whether it earns an island; other ops are claimed only as glue
    fuses: bool  # whether it can be inlined in the kernel that computes its inputs
    since: int  # the first opset that it handles
    # Whether elements meet only along the axes that it drops or entangles. A batch is cut only if every op says so.
    rows_apart: bool
    sizing: Collection[int]  # known inputs that only state its result's shape, and so may hold the batch size


OPS: dict[tuple[str, str], Op] = {}


def op(
    *names: str,
    domains: Collection[str] = ONNX,
    types: Collection[ir.DataType] = (dtypes.FLOAT,),
    check: Check | None = None,
    known: Collection[int] = (),
    quantized: bool = False,
    fuses: bool = False,
    since: int = 7,
    rows_apart: bool = False,
    sizing: Collection[int] = (),
    attributes_of: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """`attributes_of` is a function to which the lowering hands on its keywords."""

    def register(lower: F) -> F:
        parameters = [p for f in (lower, attributes_of or lower) for p in inspect.signature(f).parameters.values()]
        keywords = frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)
        required = frozenset(p.name for p in parameters if p.name in keywords - IMPLIED and p.default is p.empty)
        for domain in domains:
            for name in names:
                first = 0 if domain else since
                OPS[domain, name] = Op(
                    lower, keywords, required, types, check, known, quantized, fuses, first, rows_apart, sizing
                )
        return lower

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


def normalize_axis(axis: Size, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {hint(axis)} is outside rank {rank}")
    return int(axis) % rank


def only_first_output(graph: Graph, node: ir.Node) -> None:
    is_read = any(graph.users.get(value) or value.is_graph_output() for value in node.outputs[1:])
    require(not is_read, f"only the first output of {node.op_type} has a kernel")
