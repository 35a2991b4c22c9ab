"""An op is a function from a builder and its inputs to its outputs, with a record of all else that is known of it.

It computes floats in float32, whatever their type. The tracer rounds each result to the type of the node's output.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, Flag, auto
from typing import Any

import onnx_ir as ir

from .. import dtypes
from ..compiler.dims import Size, hint
from ..compiler.target import Assumption
from ..compiler.tensor import Tensor
from ..errors import Cause, Declined
from ..graph.graph import Graph
from ..graph.passes.steps import Step
from .bounds import Bound

ONNX = ("",)
CONTRIB = ("com.microsoft",)
IMPLIED = frozenset({"result_count", "result_type", "follow"})  # keywords that the tracer supplies

# Lowers some steps, with other tensors in place of some values, and gives the result of the last, not yet rounded.
type Follow = Callable[[Sequence[Step], Mapping[ir.Value | None, Tensor]], Tensor]
type Check = Callable[[Graph, ir.Node], None]
type Continues = Callable[[ir.Node], Mapping[int, int]]


class Work(Flag):
    OTHER = 0
    ROUNDS = auto()  # to the nearest integer
    DEQUANTIZES = auto()
    QUANTIZES = auto()
    MULTIPLIES = auto()  # matrices, perhaps by packed dot products


class Aliasing(Enum):
    """How an op's results stand to its first input. What only picks among codes leaves them codes."""

    NONE = auto()
    SELECTS = auto()  # they hold some of its elements
    REARRANGES = auto()  # they hold each of its elements once


_RELIANCE = {
    Assumption.TIES: Work.ROUNDS | Work.QUANTIZES,
    Assumption.SUBNORMALS: Work.QUANTIZES | Work.DEQUANTIZES,
    Assumption.DOT_PRODUCTS: Work.MULTIPLIES,
    Assumption.MATRICES: Work.OTHER,  # no op needs them: the kernels fall back on their other loops
}


@dataclass(frozen=True)
class Op:
    """Each default is the cautious one."""

    lower: Callable[..., Any]
    keywords: frozenset[str]  # its attributes
    required: frozenset[str]  # those that have no default
    since: int  # the first opset that it handles
    types: Collection[ir.DataType] = dtypes.REALS  # of its first input
    check: Check | None = None  # raises Declined for what can be refused before shapes are known
    known: Collection[int] = ()  # inputs that it takes as arrays on the host, while planning
    sizing: Collection[int] = ()  # those of them that only state its result's shape, and so may hold the batch size
    known_if_possible: Collection[int] = ()  # inputs that come as arrays if the host has them, and else as tensors
    # For a cache: which output continues which input. It may update that in place, or grow it without a copy.
    updates: Continues | None = None
    grows: Continues | None = None
    fuses: bool = False  # whether it can be inlined in the kernel that computes its inputs
    stores_input: bool = False  # whether it sees to storing its first input, which several such ops may rather inline
    # Whether elements meet only along the axes that it drops or entangles. A batch is cut only if every op says so.
    rows_apart: bool = False
    aliasing: Aliasing = Aliasing.NONE
    work: Work = Work.OTHER
    bound: Bound | None = None  # how far it may lie from the oracle; without one it must give the same bits
    exact_if: Callable[[ir.Node], bool] | None = None  # the nodes that must do so even though it has one
    result_scale: int | None = None  # the input that holds the scale of its result; the zero point follows it
    cpu_passes: int = 1  # how often onnxruntime's CPU provider goes over what the kernel does in one pass

    def relies_on(self, node: ir.Node, assumption: Assumption) -> bool:
        if assumption in _RELIANCE:
            return bool(self.work & _RELIANCE[assumption])
        return any(value and value.dtype in dtypes.FLOATS for value in (*node.inputs, *node.outputs))


OPS: dict[tuple[str, str], Op] = {}


def op[F: Callable[..., Any]](
    *names: str, domains: Collection[str] = ONNX, since: int = 7, attributes_of: Sequence[Callable[..., Any]] = (),
    further_keywords: Collection[str] = (), **record: Any,
) -> Callable[[F], F]:  # fmt: skip
    """`record` has fields of `Op`. `attributes_of` are the functions to which the lowering hands on its keywords.

    `further_keywords` are attributes that only its check looks at.
    """

    def register(lower: F) -> F:
        functions: list[Callable[..., Any]] = [lower, *attributes_of]
        parameters = [
            p for f in functions for p in inspect.signature(f).parameters.values() if p.kind == p.KEYWORD_ONLY
        ]
        keywords = frozenset(p.name for p in parameters).union(further_keywords)
        required = frozenset(p.name for p in parameters if p.name not in IMPLIED and p.default is p.empty)
        for domain in domains:
            for name in names:
                OPS[domain, name] = Op(lower, keywords, required, 0 if domain else since, **record)
        return lower

    return register


def record_of(node: ir.Node) -> Op | None:
    return OPS.get((node.domain, node.op_type))


def does(node: ir.Node, work: Work) -> bool:
    """Whether it does any of this work."""
    found = record_of(node)
    return found is not None and bool(found.work & work)


def is_exact(node: ir.Node) -> bool:
    """Whether it must match the oracle bit for bit, as whatever has no kernel does."""
    found = record_of(node)
    return found is None or found.bound is None or (found.exact_if is not None and found.exact_if(node))


def keeps_codes(node: ir.Node) -> bool:
    found = record_of(node)
    return found is not None and found.aliasing != Aliasing.NONE


def require(condition: object, reason: str, code: Cause = Cause.FORM) -> None:
    if not condition:
        raise Declined(reason, code)


def normalize_axis(axis: Size, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {hint(axis)} is outside rank {rank}")
    return int(axis) % rank


def never_read(*places: int) -> Check:
    """For the outputs of an op that have no kernel."""

    def check(graph: Graph, node: ir.Node) -> None:
        for place, value in enumerate(node.outputs):
            is_read = place in places and (graph.users.get(value) or value.is_graph_output())
            require(not is_read, f"output {place} of {node.op_type} has no kernel")

    return check


only_first_output = never_read(1, 2)
