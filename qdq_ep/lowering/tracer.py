"""Lowers an island, for the shapes of some inputs, to a program that also serves the shapes like them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.builder import Builder
from ..compiler.constants import Memory
from ..compiler.dims import Dim, Shape, Size
from ..compiler.program import Limits, Output, Program
from ..compiler.tensor import Dequantized, Tensor, View
from ..errors import Declined, InputError
from ..graph.graph import Evaluate, Graph, attributes, is_op
from ..graph.partition import Island
from ..ops import tables
from ..ops.movement import has_symbols
from ..ops.registry import OPS, require
from . import shapes
from .claims import has_kernel
from .traced import Traced, batched_inputs

_REARRANGING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


class Lowering:
    def __init__(self, graph: Graph, island: Island, evaluate: Evaluate, limits: Limits, fuse: bool = True) -> None:
        self.stated: dict[ir.Value, Any] = {value: value.shape for value in island.inputs}
        self.graph, self.island, self.evaluate, self.limits = graph, island, evaluate, limits
        self.shape_nodes = shapes.shape_nodes(graph, island.nodes)
        self.tables = tables.find_tables(graph, island.nodes) if fuse else {}
        self.nodes = self._live_nodes()
        self.tables = {node: self.tables[node] for node in self.nodes if node in self.tables}
        self.entries = tables.fill(graph, self.tables, evaluate)
        self.attributes = {node: self._keywords(node) for node in self.nodes}
        self.shared = self._shared_values() if fuse else set()
        self.hoisted = self._hoisted_quantizers() if fuse else {}
        self.fuse = fuse
        self.reads_values = False  # whether a trace has depended on an input's values, and not only on its shape
        self.memory: Memory = {}

    def reads(self, node: ir.Node) -> Sequence[ir.Value]:
        return [self.tables[node].root] if node in self.tables else self.graph.reads[node]

    def _live_nodes(self) -> list[ir.Node]:
        live, nodes = set(self.island.outputs), []
        for node in reversed(self.island.nodes):
            if live.intersection(node.outputs):
                nodes.append(node)
                live.update(self.reads(node))
        return nodes[::-1]

    def _keywords(self, node: ir.Node) -> dict[str, Any]:
        found = OPS.get((node.domain, node.op_type))
        implied = {"result_count": len(node.outputs), "result_type": node.outputs[0].dtype}
        return attributes(node) | {key: value for key, value in implied.items() if found and key in found.keywords}

    def _shared_values(self) -> set[ir.Value]:
        """Values that several kernels read. One whose readers all end in the same kernel need not be stored."""
        readers: dict[ir.Value, set[ir.Node | None]] = defaultdict(set)
        kernels: dict[ir.Value, set[ir.Node | None]] = defaultdict(set)
        for value in self.island.outputs:
            readers[value].add(None)
            kernels[value].add(None)
        for node in reversed(self.nodes):
            if is_op(node, "Shape", "Size"):
                continue
            ends = set().union(*(kernels[value] for value in node.outputs))
            found = OPS.get((node.domain, node.op_type))
            joins = len(ends) == 1 and None not in ends and (node in self.tables or (found and found.fuses))
            end = ends.pop() if joins else node
            for value in self.reads(node):
                readers[value].add(node)
                kernels[value].add(end)
        return {value for value in readers if len(readers[value]) > 1 and len(kernels[value]) > 1}

    def _hoisted_quantizers(self) -> dict[ir.Node, ir.Node]:
        """For the first of some reshapes and transposes that lead only to a per-tensor Q, that Q.

        Quantizing first puts the Q in the epilogue of the kernel before, and moves codes in place of floats.
        """
        graph, inside, outputs, found = self.graph, set(self.nodes), set(self.island.outputs), {}

        def rearranger_before(reader: ir.Node) -> ir.Node | None:
            value = reader.inputs[0]
            producer = value.producer() if value else None
            if not value or producer not in inside or producer in self.shape_nodes or value in outputs:
                return None
            readers = [user for user in graph.users[value] if user in inside and not is_op(user, "Shape", "Size")]
            return producer if is_op(producer, *_REARRANGING) and readers == [reader] else None

        for node in self.nodes:
            if not is_op(node, "QuantizeLinear") or node in self.tables or node in self.shape_nodes:
                continue
            parameters = [graph.stored(value) for value in node.inputs[1:] if value]
            if all(array is not None and array.size == 1 for array in parameters):
                first = node
                while earlier := rearranger_before(first):
                    first = earlier
                if first is not node:
                    found[first] = node
        return found

    def trace(self, inputs: Mapping[str, Any]) -> Traced:
        builder = Builder(self.limits, inputs, self.memory)
        try:
            return _Trace(self, builder, inputs).run()
        finally:
            self.reads_values |= bool(builder.pinned)


class _Trace:
    def __init__(self, lowering: Lowering, builder: Builder, inputs: Mapping[str, Any]) -> None:
        self._lowering, self._graph, self._inputs = lowering, lowering.graph, inputs
        self._b = builder
        self._values: dict[ir.Value, Tensor | np.ndarray] = {}
        self._on_host: set[ir.Node] = set()
        self._rows_apart = True
        self._done_early = set(lowering.hoisted.values())

    def _declare_inputs(self) -> dict[str, Shape]:
        """A size that the model fixes stays a number. Sizes with one name and one value share a symbol."""
        named: dict[Hashable, Dim] = {}
        declared = {}
        for value in self._lowering.island.inputs:
            name, array = str(value.name), self._inputs[str(value.name)]
            if not hasattr(array, "dtype") or array.dtype.kind in "OUS":
                raise Declined(f"its input {name!r} is not a tensor of numbers")
            stated = self._lowering.stated[value]
            stated = stated if stated is not None and len(stated) == len(array.shape) else None
            shape: list[Size] = []
            for axis, size in enumerate(array.shape):
                dimension = stated[axis] if stated is not None else None
                key = (getattr(dimension, "value", None) or (name, axis), size)
                if size and size != dimension and key not in named:
                    named[key] = self._b.symbols.free(size)
                shape.append(named.get(key, size))
            view = layout.allocate(dtypes.of(array.dtype), tuple(shape))
            assert view.buffer
            view.buffer.input = name
            self._values[value], declared[name] = view, view.shape
        return declared

    def run(self) -> Traced:
        b, lowering = self._b, self._lowering
        declared = self._declare_inputs()
        for node in lowering.nodes:
            b.origin = node
            try:
                self._lower(node)
            except (Declined, InputError) as reason:
                raise Declined(f"node {self._graph.names[node]!r} ({node.op_type}): {reason}") from None
        outputs, host_outputs = {}, {}
        for value in lowering.island.outputs:
            b.origin = value.producer()
            if isinstance(result := self._values[value], np.ndarray):
                host_outputs[str(value.name)] = self._concrete(value)
                continue
            view = b.store_dense(result)
            assert view.buffer
            outputs[str(value.name)] = Output(view.buffer, view.dtype, view.shape)
        tensors = {value: tensor.current for value, tensor in self._values.items() if isinstance(tensor, Tensor)}
        sizes = {value: tensor.shape for value, tensor in tensors.items()}
        program = Program(b.symbols, b.dispatches, outputs, b.status, lowering.limits)
        may_cut = self._rows_apart and not b.pinned
        return Traced(
            program=program,
            shapes=declared,
            pinned=b.pinned,
            host_outputs=host_outputs,
            stored={
                v
                for v, tensor in tensors.items()
                if isinstance(tensor, View) and tensor.is_plain and tensor.dtype == v.dtype
            },
            taken_apart={v for v in tensors if isinstance(self._values[v], Dequantized) or b.is_constant(tensors[v])},
            static={value: [None if isinstance(n, Dim) else n for n in shape] for value, shape in sizes.items()},
            on_host=self._on_host,
            batched=batched_inputs(self._graph, lowering.island, sizes) if may_cut else frozenset(),
            oversize=b.oversize or program.oversize,
        )

    def _lower(self, node: ir.Node) -> None:
        b, lowering = self._b, self._lowering
        results: Any
        if node in lowering.tables:
            table = lowering.tables[node]
            results = tables.look_up(b, self._tensor(table.root), table, lowering.entries[node])
        elif node in lowering.shape_nodes and (results := self._on_the_host(node)) is not None:
            self._on_host.add(node)
        elif node in self._done_early:
            results = self._first_input(node)
        elif quantizer := lowering.hoisted.get(node):
            results = self._call(node, self._call(quantizer, self._first_input(node)))
        else:
            results = self._call(node)
        for value, result in zip(node.outputs, results if isinstance(results, list | tuple) else [results]):
            if isinstance(result, Tensor) and not lowering.fuse:
                result = b.store_dense(result)
            elif value in lowering.shared and isinstance(result, Tensor) and not b.is_cheap(result):
                b.make_cheap(result)
            self._values[value] = result

    def _first_input(self, node: ir.Node) -> Tensor:
        assert node.inputs[0]
        return self._tensor(node.inputs[0])

    def _call(self, node: ir.Node, first: Tensor | None = None) -> Any:
        """The node's lowering, perhaps with another first input."""
        b, found = self._b, OPS[node.domain, node.op_type]
        b.origin, b.opset = node, 0 if node.domain else self._graph.opset
        inputs: list[Any] = [first] if first else []
        for index in range(len(inputs), len(node.inputs)):
            value = node.inputs[index]
            inputs.append(value and (self._array(value) if index in found.known else self._tensor(value)))
            if value and index in found.known and index not in found.sizing and has_symbols(inputs[-1]):
                b.symbols.entangle(*inputs[-1].flat)
        self._rows_apart &= found.rows_apart
        return found.lower(b, *inputs, **self._lowering.attributes[node])

    def _on_the_host(self, node: ir.Node) -> np.ndarray | list[np.ndarray] | None:
        """None for a node that is better left to a kernel: one whose result grows with a symbolic size."""
        given = self._lowering.attributes[node]
        operands = [self._found(value) if value else None for value in node.inputs]
        if is_op(node, "Shape", "Size"):
            assert operands[0] is not None
            return shapes.measure(node, operands[0].shape, given)
        arrays = [operand for operand in operands if not isinstance(operand, Tensor)]
        if len(arrays) == len(operands) and (result := shapes.evaluate(node, arrays, given)) is not None:
            return result
        grows = is_op(node, "Range", "ConstantOfShape", "Expand", "Slice") and any(
            array is not None and has_symbols(array) for array in arrays[node.op_type in ("Expand", "Slice") :]
        )
        if (grows or len(arrays) < len(operands)) and has_kernel(self._graph, node):
            return None
        return self._by_oracle(node)

    def _by_oracle(self, node: ir.Node) -> list[np.ndarray]:
        inputs = {value: self._concrete(value) for value in self._graph.boundary([node])}
        return self._lowering.evaluate([node], inputs, node.outputs)

    def _found(self, value: ir.Value) -> Tensor | np.ndarray | None:
        return self._values[value] if value in self._values else self._graph.constant(value)

    def _array(self, value: ir.Value) -> np.ndarray:
        """A value on the host, its symbols intact."""
        found = self._found(value)
        if isinstance(found, np.ndarray):
            return found
        producer = value.producer()
        if producer in self._lowering.shape_nodes:
            assert producer
            return self._by_oracle(producer)[producer.outputs.index(value)]
        assert found
        known = self._b.known(found, pin_inputs=True)
        if known is None:
            raise Declined(f"{value.name!r} is computed on the GPU, but is needed to plan the kernel")
        return np.broadcast_to(known.read(), tuple(map(int, found.shape)))

    def _concrete(self, value: ir.Value) -> np.ndarray:
        array = self._array(value)
        assert value.dtype
        return (
            np.array([*map(int, array.flat)], value.dtype.numpy()).reshape(array.shape)
            if array.dtype == object
            else array
        )

    def _constant(self, value: ir.Value) -> View:
        graph = self._graph  # the view outlives this trace, and must not keep it
        assert value.dtype and value.shape is not None
        return layout.deferred(value.dtype, value.shape.numpy(), lambda: np.asarray(graph.constant(value)))

    def _tensor(self, value: ir.Value) -> Tensor:
        found = self._values.get(value)
        if isinstance(found, Tensor):
            return found
        if found is None:
            if value not in self._lowering.memory:
                self._lowering.memory[value] = self._constant(value)
            return self._lowering.memory[value]
        if found.dtype == object and found.size == 1:
            assert value.dtype
            size = found.item()
            require(-(2**31) <= size < 2**31, dtypes.BEYOND_INT32)
            self._b.symbols.entangle(size)
            return replace(layout.integer(size), dtype=value.dtype, shape=found.shape, strides=(0,) * found.ndim)
        return layout.constant(self._concrete(value))
