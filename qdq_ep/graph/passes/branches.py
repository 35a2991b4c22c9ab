"""Puts the chosen branch of an If in its place."""

import itertools
from collections.abc import Iterator, Mapping

import onnx_ir as ir


def is_if(node: ir.Node) -> bool:
    """Whether it is an If that is sound enough to take apart. onnxruntime names the fault of any other."""
    if node.op_type != "If" or node.domain or len(node.inputs) != 1 or node.inputs[0] is None:
        return False
    bodies = [node.attributes.get(name) for name in ("then_branch", "else_branch")]
    graphs = [body.as_graph() for body in bodies if body and body.type == ir.AttributeType.GRAPH]
    return len(graphs) == 2 and all(not body.inputs and len(body.outputs) == len(node.outputs) for body in graphs)


def branch_name(condition: bool) -> str:
    return "then_branch" if condition else "else_branch"


def _defined(graph: ir.Graph) -> Iterator[ir.Value]:
    for body in (graph, *graph.subgraphs()):
        yield from (*body.inputs, *body.initializers.values(), *(value for node in body for value in node.outputs))


def _unused(name: str, taken: set[str | None]) -> str:
    options = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
    taken.add(free := next(option for option in options if option not in taken))
    return free


class ChooseBranches(ir.passes.InPlacePass):
    """Ifs are numbered in the order of the model, nested ones too, so that a number means the same in every copy."""

    def __init__(self, conditions: Mapping[int, bool]) -> None:
        super().__init__()
        self._conditions = conditions
        self.numbers: dict[ir.Node, int] = {}
        self.taken: dict[ir.Node, bool] = {}
        self.came_from: dict[ir.Node, ir.Node] = {}  # for each node that is new in the graph, its If
        self._moved: dict[ir.Value, None] = {}  # values whose names were unique only in their branch
        self._initializers: list[ir.Value] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        self.numbers = {node: number for number, node in enumerate(filter(is_if, graph.all_nodes()))}
        for node, number in self.numbers.items():  # an outer If comes before those inside it
            if number in self._conditions:
                self.taken[node] = self._conditions[number]
                self._inline(graph, node, node.attributes[branch_name(self._conditions[number])].as_graph())
        if self.taken:
            self._make_names_unique(graph)
        for value in self._initializers:
            graph.initializers.add(value)
        return ir.passes.PassResult(model, modified=bool(self.taken))

    def _inline(self, graph: ir.Graph, node: ir.Node, body: ir.Graph) -> None:
        nodes, results, initializers = list(body), list(body.outputs), list(body.initializers.values())
        body.outputs.clear()
        body.initializers.clear()
        body.remove(nodes)
        own = {value for inner in nodes for value in inner.outputs}
        self._moved |= dict.fromkeys([*initializers, *(value for inner in nodes for value in inner.outputs)])
        self._initializers += initializers
        for index, result in enumerate(results):
            if result not in own:  # it is a constant, comes from outside, or is returned twice
                nodes.append(ir.node("Identity", [result], name=f"{node.name or 'If'}/result{index}"))
                results[index] = nodes[-1].outputs[0]
            own.discard(result)
        graph.insert_before(node, nodes)
        self.came_from |= dict.fromkeys(nodes, node)
        for output, result in zip(node.outputs, results):
            if output.name:
                result.name, result.type = output.name, result.type or output.type
                output.replace_all_uses_with(result, replace_graph_outputs=True)
                if output in self._moved:
                    self._moved[result] = None
                else:
                    self._moved.pop(result, None)
        graph.remove(node, safe=True)

    def _make_names_unique(self, graph: ir.Graph) -> None:
        taken = {value.name for value in _defined(graph) if value not in self._moved}
        for value in self._moved:
            producer = value.producer()
            if value.name and (producer is None or producer.graph is graph):
                value.name = _unused(value.name, taken)
        taken = {node.name for node in graph if node not in self.came_from}
        for node in graph:
            if node in self.came_from and node.name:
                node.name = _unused(node.name, taken)
