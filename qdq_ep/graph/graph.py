"""A loaded model with what partitioning asks of it: order, readers, types and constants."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import ClosedError, ModelError, QdqError, one_line
from .load import Loaded, ModelSource, read
from .passes.flattening import flatten
from .scales import misfit
from .tensors import drop_tensors
from .types import DOMAINS, infer_types
from .weights import LARGE, Weight

# Runs nodes literally on the CPU: (nodes, values of their inputs, values wanted) -> their arrays.
type Evaluate = Callable[[Sequence[ir.Node], Mapping[ir.Value, Any], Sequence[ir.Value]], list[Any]]

_FOLDED_BYTES = 32 << 20  # of results that are kept; beyond this, they would be a second copy of the weights
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether it is one of these ops, in onnx's spelling or in onnxruntime's."""
    return node is not None and node.op_type in op_types and node.domain in DOMAINS


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def producers(value: ir.Value | None, through: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Its producer, and on up the first inputs for as long as `through` accepts the nodes."""
    path = []
    while node := value.producer() if value else None:
        path.append(node)
        value = node.inputs[0] if through(node) else None
    return path


def dequantizer(value: ir.Value | None, through: Callable[[ir.Node], bool]) -> ir.Node | None:
    """The DequantizeLinear whose result reaches it through such nodes alone."""
    return next((node for node in producers(value, through) if is_op(node, "DequantizeLinear")), None)


def attributes(node: ir.Node) -> dict[str, Any]:
    return {
        name: attribute.value.numpy() if attribute.type == ir.AttributeType.TENSOR else attribute.value
        for name, attribute in node.attributes.items()
    }


def overridable(model: ir.Model) -> list[ir.Value]:
    """Before IR version 4 every initializer had to be listed as an input, so that says nothing."""
    return [value for value in model.graph.inputs if value.const_value is not None and model.ir_version >= 4]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    given = node.attributes.values()
    single = [attribute.value for attribute in given if attribute.type == ir.AttributeType.GRAPH]
    return single + [body for a in given if a.type == ir.AttributeType.GRAPHS for body in a.value]


def is_random(node: ir.Node) -> bool:
    inner = (child for body in subgraphs(node) for child in body)
    return node.op_type.startswith(_RANDOM) or any(map(is_random, inner))


def _reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and the outer values that its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node):
        inner = [value for child in body for value in _reads(child)] + list(body.outputs)
        own = {*body.inputs, *body.initializers.values(), *(out for child in body for out in child.outputs)}
        values += [value for value in inner if value not in own]
    return list(dict.fromkeys(values))


def _fixed_bytes(value: ir.Value) -> int:
    """0 where its shape was not inferred."""
    if value.shape is None or not value.shape.is_static() or value.dtype in (None, ir.DataType.STRING):
        return 0
    assert value.dtype
    return prod(value.shape.numpy()) * value.dtype.bitwidth // 8


def _computed_when_read(evaluate: Evaluate, node: ir.Node, value: ir.Value) -> ir.LazyTensor:
    assert value.dtype and value.shape is not None
    return ir.LazyTensor(lambda: ir.Tensor(evaluate([node], {}, [value])[0]), value.dtype, value.shape)


class Graph:
    def __init__(
        self,
        source: ModelSource | Loaded,
        overridden: Collection[str] = (),
        conditions: Mapping[int, bool] | None = None,
    ) -> None:
        """An initializer that is also an input is a constant, unless it is named in `overridden`.

        `conditions` has the values of some Ifs, by their number in `if_numbers`.
        """
        loaded = source if isinstance(source, Loaded) else read(source)
        self.label, self.model, self.declared, self.files, _ = loaded
        graph = self.model.graph
        self.given, self.if_numbers = flatten(self.model, self.label, conditions or {})
        self.names = {node: given.name for given in self.given for node in given.nodes}
        for node, name in self.names.items():
            node.name = node.name or name  # for onnxruntime's errors and profiles
        self.overridable = overridable(self.model)
        self.inputs = [value for value in graph.inputs if value.const_value is None or value.name in overridden]
        self.outputs = list(graph.outputs)
        self._constants: dict[ir.Value, np.ndarray | ir.TensorProtocol] = {
            value: value.const_value for value in graph.initializers.values() if value.const_value is not None
        }
        for value in self.inputs:
            self._constants.pop(value, None)
        for value in self._constants:  # a stale or partial description of one would mislead the inference
            assert value.const_value is not None
            value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
        self.reads = self._sorted_reads()
        self.nodes = list(self.reads)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.users: dict[ir.Value, list[ir.Node]] = defaultdict(list)
        for node, values in self.reads.items():
            for value in values:
                self.users[value].append(node)
        self.folded: set[ir.Node] = set()
        self.deferred: set[ir.Node] = set()  # folded, but computed only when their results are read
        self._is_released = False
        for node in self.nodes:
            if is_op(node, "Constant"):
                value = node.outputs[0]
                value.shape = None  # a merged decoder states the shape that its other branch gives
                tensor = value.const_value = ir.convenience.get_const_tensor(value, propagate_shape_type=True)
                assert tensor is not None
                self._constants[value] = tensor
                self.folded.add(node)
        for value, stored in list(self._constants.items()):  # so that a damaged one is found now
            if value in self.users and not isinstance(stored, Weight):
                self.constant(value)
        self.invalid = infer_types(self.model, self.reads, loaded.options)
        for node in self.nodes:
            if is_op(node, "QuantizeLinear", "DequantizeLinear") and (fault := misfit(node)):
                raise ModelError(f"{self.label}: node {self.names[node]!r}: {fault}")

    @property
    def opset(self) -> int:
        return self.model.opset_imports.get("", 0)

    def _sorted_reads(self) -> dict[ir.Node, list[ir.Value]]:
        graph = self.model.graph
        reads = {node: _reads(node) for node in graph}
        defined = {*graph.inputs, *graph.initializers.values()}
        in_order = True
        for node, values in reads.items():
            in_order = in_order and defined.issuperset(values)
            defined.update(node.outputs)
        for value in [*(value for values in reads.values() for value in values), *graph.outputs]:
            if value not in defined:
                raise ModelError(f"{self.label}: nothing produces the value {value.name!r}")
        if not in_order:
            try:
                graph.sort()
            except ValueError:
                raise ModelError(f"{self.label}: the graph has a cycle") from None
        return {node: reads[node] for node in graph}

    @property
    def has_doubtful_nodes(self) -> bool:
        """Whether some node breaks its schema, or has results that neither onnx nor onnxruntime could type."""
        untyped = (node for node in self.nodes if any(value.name and not value.type for value in node.outputs))
        are_unknown = (not subgraphs(node) and all(value.type for value in self.reads[node]) for node in untyped)
        return bool(self.invalid) or any(are_unknown)

    def is_constant(self, value: ir.Value | None) -> bool:
        return value in self._constants

    def stored(self, value: ir.Value | None) -> np.ndarray | ir.TensorProtocol | None:
        """A constant as it is held, which tells its size and shape without being read."""
        found = self._constants.get(value) if value else None
        if self._is_released:
            raise ClosedError("the session is closed")
        return found

    def is_large(self, value: ir.Value) -> bool:
        found = self.stored(value)
        return found is not None and value.dtype != ir.DataType.STRING and found.nbytes >= LARGE

    def constant(self, value: ir.Value | None) -> np.ndarray | None:
        """A large one is read anew on each call, so do not keep it."""
        found = self.stored(value)
        if found is None or isinstance(found, np.ndarray):
            return found
        assert value
        try:
            array = found.numpy()
        except QdqError:
            raise
        except ValueError as error:
            raise ModelError(f"{self.label}: tensor {value.name!r} is damaged: {one_line(error)}") from error
        if not self.is_large(value):
            self._constants[value] = array
        return array

    def release(self) -> None:
        """Free the constants. The nodes stay, for `explain`."""
        self._is_released = True
        for value in self._constants:
            self._constants[value], value.const_value = np.empty(0), None
        drop_tensors(self.model)

    def is_weight(self, node: ir.Node | None) -> bool:
        """Whether it dequantizes a constant."""
        return node is not None and is_op(node, "DequantizeLinear") and all(map(self.is_constant, self.reads[node]))

    def is_gathered(self, value: ir.Value) -> bool:
        """Whether it is the table of a Gather, as it is or dequantized."""
        readers = [user for user in self.users.get(value, ()) if user.inputs and user.inputs[0] is value]
        dequantized = (reader.outputs[0] for reader in readers if is_op(reader, "DequantizeLinear"))
        return any(is_op(reader, "Gather") for reader in readers) or any(map(self.is_gathered, dequantized))

    def is_tied(self, node: ir.Node) -> bool:
        """Whether it transposes a weight that others read as it is, such as an embedding that gives the logits too."""
        weight = node.inputs[0] if is_op(node, "Transpose") else None
        return bool(weight and self.is_large(weight) and self.users[weight][1:] and _fixed_bytes(node.outputs[0]))

    def weight_bytes(self, nodes: Iterable[ir.Node]) -> int:
        read = {value for node in nodes for value in self.reads[node]}
        return sum(stored.nbytes for value in read if (stored := self.stored(value)) is not None)

    def is_pure(self, node: ir.Node) -> bool:
        """Whether it gives tensors that follow from its inputs alone, so that it can be evaluated ahead of a run."""
        if subgraphs(node) or is_random(node) or node in self.invalid or not is_op(node, node.op_type):
            return False
        return all(isinstance(value.type, ir.TensorType) for value in node.outputs if value.name)

    def fold_constants(self, evaluate: Evaluate, keep_weights: bool) -> None:
        """Compute what depends on no input. Matrices and filters stay quantized with `keep_weights`, or if large."""
        pending: dict[ir.Value, ir.Node] = {}
        room = _FOLDED_BYTES

        def compute_pending() -> None:
            for value, array in zip(pending, evaluate(list(dict.fromkeys(pending.values())), {}, list(pending))):
                self._constants[value], value.shape = array, ir.Shape(array.shape)
            self.folded.update(pending.values())  # only now, so that a node that fails is not taken for computed
            pending.clear()

        for node in self.nodes:
            reads, results = self.reads[node], [value for value in node.outputs if value.name]
            if node in self.folded or not all(v in pending or v in self._constants for v in reads):
                continue
            shape = node.inputs[0].shape if node.inputs and node.inputs[0] else None
            is_weight = is_op(node, "DequantizeLinear") and (shape is None or len(shape) > 1)
            sizes = [_fixed_bytes(value) for value in results]
            if not self.is_pure(node) or (is_weight and (keep_weights or sum(sizes) > room)):
                continue
            if not (keep_weights and self.is_tied(node)) and (sum(sizes) <= room or min(sizes, default=0) < LARGE):
                room -= sum(sizes)
                pending |= dict.fromkeys(results, node)
                continue
            if any(value in pending for value in reads):
                compute_pending()
            self.folded.add(node)
            self.deferred.add(node)
            self._constants |= {value: _computed_when_read(evaluate, node, value) for value in results}
        if pending:
            compute_pending()

    def boundary(self, nodes: Sequence[ir.Node]) -> list[ir.Value]:
        """What these nodes read from outside, constants aside."""
        made = {value for node in nodes for value in node.outputs}
        read = dict.fromkeys(value for node in nodes for value in self.reads[node])
        return [value for value in read if value not in made and value not in self._constants]

    def ancestors(self, values: Sequence[ir.Value], follow: Callable[[ir.Value], bool]) -> list[ir.Node]:
        """The producers of `values`, and theirs through each value that `follow` accepts, in graph order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in found:
                found.add(node)
                pending += filter(follow, self.reads[node])
        return sorted(found, key=self.position.__getitem__)
