"""8-bit functions of one 8-bit value. The oracle computes all 256 results, so any activation is exact."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ... import dtypes
from ..graph import Evaluate, Graph, input_at, is_op
from .steps import OURS, Step

LOOKUP = OURS, "Lookup"
POINTWISE = """Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Div Elu Erf Exp FastGelu
    Floor Gelu HardSigmoid HardSwish LeakyRelu Log Max Min Mish Mul Neg PRelu Pow QuickGelu
    Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Swish
    Tan Tanh ThresholdedRelu""".split()
WHOLE_UNITS = ("QLinearSigmoid", "QLinearLeakyRelu")
_MAX_NODES = 32


class Table(NamedTuple):
    root: ir.Value  # the 8-bit value that it is a function of
    nodes: tuple[ir.Node, ...]
    rank: int  # the highest among its constants, to which the result broadcasts


def _takes_any_shape(node: ir.Node, varying: list[ir.Value]) -> bool:
    """A table is filled from 256 codes in a row, which no block, bias or limit may be tied to."""
    if is_op(node, "Clip", "PRelu"):
        return varying == [node.inputs[0]] and node.inputs.count(varying[0]) == 1
    return not node.attributes.get_int("block_size") and not (is_op(node, "FastGelu") and input_at(node, 1))


def find_tables(graph: Graph, nodes: Sequence[ir.Node]) -> dict[ir.Node, Table]:
    """For each node that ends such a function, its table."""
    chains: dict[ir.Value, Table] = {}  # float values that are functions of one 8-bit value
    tables: dict[ir.Node, Table] = {}
    for node in nodes:
        if node in graph.invalid or not is_op(node, "QuantizeLinear", "DequantizeLinear", *POINTWISE, *WHOLE_UNITS):
            continue
        varying = [value for value in graph.reads[node] if not graph.is_constant(value)]
        constants = [array for value in graph.reads[node] if (array := graph.stored(value)) is not None]
        if not varying or any(array.size != 1 for array in constants) or not _takes_any_shape(node, varying):
            continue
        result = node.outputs[0]
        if is_op(node, "DequantizeLinear", *WHOLE_UNITS):
            if varying == [node.inputs[0]] and varying[0].dtype in dtypes.BYTES:
                table = Table(varying[0], (node,), 0)
                if result.dtype in dtypes.REALS:
                    chains[result] = table
                elif result.dtype in dtypes.BYTES:
                    tables[node] = table
        elif all(value in chains for value in varying) and (joined := _join([chains[v] for v in varying], tables)):
            if len(joined.nodes) >= _MAX_NODES:
                continue
            if not is_op(node, "QuantizeLinear"):
                rank = max([joined.rank, *(len(array.shape) for array in constants if not is_op(node, "Clip"))])
                chains[result] = Table(joined.root, (*joined.nodes, node), rank)
            elif varying == [node.inputs[0]] and result.dtype in dtypes.BYTES and len(joined.nodes) > 1:
                tables[node] = joined._replace(nodes=(*joined.nodes, node))
    return tables


def _join(parts: list[Table], tables: dict[ir.Node, Table]) -> Table | None:
    """One root for all parts. One may be a table of another's root, as in x * Q(Sigmoid(x))."""
    roots = {part.root for part in parts}
    inner = [tables[p] for root in roots if (p := root.producer()) in tables and tables[p].root in roots]  # type: ignore[index]
    roots -= {table.nodes[-1].outputs[0] for table in inner}
    if len(roots) != 1:
        return None
    nodes = dict.fromkeys(node for part in inner + parts for node in part.nodes)
    return Table(roots.pop(), tuple(nodes), max(part.rank for part in inner + parts))


def _entries(graph: Graph, table: Table, evaluate: Evaluate) -> np.ndarray:
    assert table.root.dtype
    rank = 1 if table.root.shape is None else max(len(table.root.shape), 1)
    codes = np.arange(256, dtype=np.uint8).view(table.root.dtype.numpy()).reshape(*[1] * (rank - 1), 256)
    nodes = sorted(table.nodes, key=graph.position.__getitem__)
    return evaluate(nodes, {table.root: codes}, table.nodes[-1].outputs)[0].reshape(256)


def tabulate(graph: Graph, steps: Sequence[Step], evaluate: Evaluate) -> list[Step]:
    """The last step of each table becomes a lookup. Those before it stay, for whoever else reads them."""
    tables = find_tables(graph, [step.node for step in steps])

    def as_lookup(step: Step, table: Table) -> Step:
        given = {"entries": functools.partial(_entries, graph, table, evaluate), "rank": table.rank}
        return Step(LOOKUP, (table.root,), step.outputs, given, table.nodes)

    return [as_lookup(step, tables[step.node]) if step.node in tables else step for step in steps]
