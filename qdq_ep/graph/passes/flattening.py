"""Inlines functions and chosen branches, and remembers which node of the model as given each node stands for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftSubgraphInitializersToMainGraphPass

from ...errors import ModelError, one_line
from ..weights import LARGE
from .branches import ChooseBranches, branch_name, is_if

_CALLER = "qdq_ep.caller"


@dataclass
class GivenNode:
    name: str
    op_type: str
    nodes: list[ir.Node] = field(default_factory=list)  # that it became: several, for a call of a local function
    branch: str | None = None  # of an If, which runs in its place


class Flattened(NamedTuple):
    given: list[GivenNode]  # the nodes of a chosen branch follow their If
    if_numbers: dict[ir.Node, int]


def _as_given(graph: ir.Graph, prefix: str, within: tuple) -> Iterator[tuple[ir.Node, GivenNode, tuple]]:
    """With the choices that lead to each node."""
    for position, node in enumerate(graph):
        name = node.name or f"{prefix}{node.op_type}#{position}"
        yield node, GivenNode(name, node.op_type), within
        for condition in (True, False) if is_if(node) else ():
            branch = branch_name(condition)
            yield from _as_given(node.attributes[branch].as_graph(), f"{name}/{branch}/", (*within, (node, condition)))


def _lift_weights(model: ir.Model) -> None:
    """A subgraph is handed to onnxruntime in one message, which has no room for large tensors."""
    inner = (value.const_value for body in model.graph.subgraphs() for value in body.initializers.values())
    if any(tensor is not None and tensor.nbytes >= LARGE for tensor in inner):
        LiftSubgraphInitializersToMainGraphPass()(model)


def flatten(model: ir.Model, label: str, conditions: Mapping[int, bool]) -> Flattened:
    entries = list(_as_given(model.graph, "", ()))
    if model.functions:
        for index, (node, *_) in enumerate(entries):
            node.metadata_props[_CALLER] = str(index)
        try:
            InlinePass()(model)
        except (ir.passes.PassError, ir.passes.InvariantError, ValueError) as error:
            raise ModelError(f"{label}: its functions cannot be inlined: {one_line(error)}") from error
    choice = ChooseBranches(conditions)
    choice(model)
    _lift_weights(model)

    owners = {node: given for node, given, _ in entries}
    for node in model.graph:
        source = node
        while source not in owners and source in choice.came_from and _CALLER not in source.metadata_props:
            source = choice.came_from[source]
        owner = owners.get(source) or entries[int(source.metadata_props[_CALLER])][1]
        owner.nodes.append(node)
    for node in choice.taken.keys() & owners.keys():
        owners[node].branch = branch_name(choice.taken[node])
    shown = [given for _, given, within in entries if all(choice.taken.get(node) is side for node, side in within)]
    return Flattened(shown, choice.numbers)
