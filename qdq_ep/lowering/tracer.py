"""Traces an island on the shapes of some inputs, to a program that also serves the shapes like them."""

from collections import ChainMap
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from .. import dtypes
from ..compiler import layout
from ..compiler.buffers import BY_POSITION, Constant, Input
from ..compiler.builder import Builder
from ..compiler.dims import Dim, Size, hint, product
from ..compiler.program import Output, Program
from ..compiler.tensor import Dequantized, Tensor, View, is_cache
from ..errors import Cause, Declined, InputError, Reason
from ..graph.graph import attributes
from ..graph.passes.steps import OURS, Step
from ..graph.passes.tables import LOOKUP
from ..ops.movement import has_symbols
from ..ops.quantize import narrow
from ..ops.registry import OPS, require
from . import shapes
from .claims import check_kernel, has_kernel
from .island import Lowering
from .traced import Caches, Premises, Refused, Traced, batched_inputs, concrete

# For each op whose result grows with a size, the first of the inputs that say how much.
_SIZED_FROM = {"Range": 0, "ConstantOfShape": 0, "Expand": 1, "Slice": 1}


def trace(lowering: Lowering, inputs: Mapping[str, Any], caches: Caches, on_the_host: bool = False) -> Traced | Refused:
    """With `on_the_host`, every output is one that planning gives."""
    return _Trace(lowering, inputs, caches).run(on_the_host)


class _Trace:
    def __init__(self, lowering: Lowering, inputs: Mapping[str, Any], caches: Caches) -> None:
        self._lowering, self._setting, self._inputs = lowering, lowering.setting, inputs
        self._graph = lowering.setting.graph
        self._b = Builder(lowering.target, inputs, lowering.setting.memory)
        self._premises = Premises({}, [], self._b.pinned, caches)
        self._values: MutableMapping[ir.Value, Tensor | np.ndarray] = {}
        self._fed_sizes: dict[str, np.ndarray] = {}
        self._on_host: set[ir.Node] = set()
        self._rows_apart = True

    def _declare_inputs(self) -> None:
        """A size that the model fixes stays a number. Sizes with one name and one value share a symbol."""
        named: dict[Hashable, Dim] = {}
        for value in self._lowering.island.inputs:
            name, array = str(value.name), self._inputs[str(value.name)]
            stated = self._lowering.stated[value]
            stated = stated if stated is not None and len(stated) == len(array.shape) else None
            sizes: list[Size] = []
            for axis, size in enumerate(array.shape):
                dimension = stated[axis] if stated is not None else None
                key = (getattr(dimension, "value", None) or (name, axis), size)
                if size and size != dimension and key not in named:
                    named[key] = self._b.symbols.free(size)
                sizes.append(named.get(key, size))
            dtype, shape = dtypes.of(array.dtype), tuple(sizes)
            buffer = Input(
                layout.nbytes(dtype, product(shape)), name, *(name in names for names in self._premises.caches)
            )
            order = BY_POSITION if buffer.by_position else None
            self._values[value] = replace(layout.allocate(dtype, shape, order), buffer=buffer)
            self._premises.shapes[name] = shape

    def run(self, on_the_host: bool) -> Traced | Refused:
        b, outputs, host_outputs = self._b, {}, {}
        self._declare_inputs()
        node: ir.Node | None = None
        try:
            for step in self._lowering.steps:
                b.origin = node = step.node
                self._lower(step)
            for value in self._lowering.island.outputs:
                b.origin = node = value.producer()
                if on_the_host or isinstance(result := self._values[value], np.ndarray):
                    host_outputs[value] = self._array(value)
                else:
                    outputs[str(value.name)] = self._output(str(value.name), result)
            if not on_the_host and (node := self._reader_of_oversize_weights()):
                raise Declined("its weights are larger than the adapter can bind", Cause.TOO_LARGE)
        except (Declined, InputError) as error:
            reason = error.reason if isinstance(error, Declined) else Reason(str(error))
            return Refused(self._premises, b.symbols.compile([]), reason._replace(node=node))
        return self._finish(outputs, host_outputs)

    def _output(self, name: str, result: Tensor) -> Output:
        b, cache = self._b, self._lowering.caches.get(name)
        view = result if cache and isinstance(result, View) and result in b.grown else b.store_dense(result)
        assert view.buffer
        if cache and view in b.grown:
            return Output(view.buffer, view.dtype, view.shape, b.grown[view], by_position=True)
        is_updated = cache and cache.is_updated and is_cache(view)
        return Output(view.buffer, view.dtype, view.shape, cache.past if cache and is_updated else None)

    def _finish(self, outputs: dict[str, Output], host_outputs: dict[ir.Value, np.ndarray]) -> Traced:
        b, lowering = self._b, self._lowering
        tensors = {value: tensor.current for value, tensor in self._values.items() if isinstance(tensor, Tensor)}
        sizes = {value: tensor.shape for value, tensor in tensors.items()}
        reported = [size for array in host_outputs.values() if has_symbols(array) for size in array.flat]
        program = Program(b.symbols, b.kernels, outputs, lowering.target, reported)
        may_cut = self._rows_apart and not b.pinned
        return Traced(
            premises=self._premises,
            program=program,
            host_outputs=host_outputs,
            stored={value for value, tensor in tensors.items() if isinstance(tensor, View) and tensor.is_plain},
            taken_apart={v for v in tensors if isinstance(self._values[v], Dequantized) or b.is_constant(tensors[v])},
            static={value.name: [None if isinstance(n, Dim) else n for n in shape] for value, shape in sizes.items()},
            on_host=self._on_host,
            batched=batched_inputs(lowering.island, lowering.steps, sizes) if may_cut else frozenset(),
            oversize=b.oversize or program.oversize,
        )

    def _reader_of_oversize_weights(self) -> ir.Node | None:
        """A smaller batch would not help that node, and the others need not suffer for it."""
        graph, target = self._graph, self._lowering.target
        for kernel in self._b.kernels:
            weights = (binding for binding in kernel.bindings if isinstance(binding.buffer, Constant))
            if any(w.buffer.nbytes > (target.buffer_bytes if w.window else target.binding_bytes) for w in weights):
                nodes = (node for node in kernel.origins if isinstance(node, ir.Node) and not graph.is_weight(node))
                for node in sorted(nodes, key=graph.position.__getitem__):
                    if any(graph.is_large(value) or graph.is_weight(value.producer()) for value in graph.reads[node]):
                        return node
        return None

    def _lower(self, step: Step) -> None:
        b = self._b
        results: Any = self._on_the_host(step) if self._is_for_the_host(step) else None
        if results is None:
            results = self._call(step)
        else:
            self._on_host.add(step.node)
        for value, result in zip(step.outputs, results if isinstance(results, list | tuple) else [results]):
            if isinstance(result, Tensor) and result.dtype == dtypes.FLOAT and value.dtype in dtypes.FLOATS:
                result = narrow(b, result, value.dtype)
            if isinstance(result, Tensor) and not self._setting.fuses:
                result = b.store_dense(result)
            elif value in self._lowering.shared and isinstance(result, Tensor) and not b.is_cheap(result):
                b.make_cheap(result)
            self._values[value] = result

    def _is_for_the_host(self, step: Step) -> bool:
        """Unless a pass has changed it. Shape may read whatever has the same shape."""
        is_literal = step.inputs == tuple(step.node.inputs) and step.outputs == tuple(step.node.outputs)
        return step.node in self._setting.on_host and (is_literal or step.reads_only_shapes)

    def _call(self, step: Step) -> Any:
        if step.node in self._setting.tabled and step.op != LOOKUP:  # some refusal has broken its table
            check_kernel(self._graph, step.node)
        b, found = self._b, OPS[step.op]
        b.opset = self._graph.opset if step.op[0] in ("", OURS) else 0
        inputs: list[Any] = []
        for index, value in enumerate(step.inputs):
            is_known = index in found.known or (index in found.known_if_possible and self._is_at_hand(value))
            inputs.append(value and (self._array(value) if is_known else self._tensor(value)))
            if value and is_known and index not in found.sizing and has_symbols(inputs[-1]):
                b.symbols.entangle(*inputs[-1].flat)
        self._rows_apart &= found.rows_apart
        implied = {"result_count": len(step.outputs), "result_type": step.outputs[0].dtype, "follow": self._follow}
        return found.lower(b, *inputs, **step.attributes, **{k: v for k, v in implied.items() if k in found.keywords})

    def _follow(self, steps: Sequence[Step], given: Mapping[ir.Value | None, Tensor]) -> Tensor:
        outer = self._values
        self._values = ChainMap({value: tensor for value, tensor in given.items() if value}, outer)
        try:
            for step in steps:
                result = self._values[step.outputs[0]] = self._call(step)
        finally:
            self._values = outer
        return result

    def _on_the_host(self, step: Step) -> np.ndarray | list[np.ndarray] | None:
        """None for a node that is better left to a kernel: one whose result grows with a symbolic size."""
        node = step.node
        if step.reads_only_shapes:
            measured = self._found(step.reads[0])
            assert measured is not None
            return shapes.measure(node, measured.shape, step.attributes)
        operands = [self._operand_on_the_host(value) if value else None for value in step.inputs]
        arrays = [operand for operand in operands if not isinstance(operand, Tensor)]
        has_all = len(arrays) == len(operands)
        if has_all and (result := shapes.evaluate(node, arrays, step.attributes)) is not None:
            return result
        sizing = arrays[_SIZED_FROM[node.op_type] :] if node.op_type in _SIZED_FROM else []
        grows = any(array is not None and has_symbols(array) for array in sizing)
        return None if (grows or not has_all) and has_kernel(self._graph, node) else self._by_oracle(node)

    def _operand_on_the_host(self, value: ir.Value) -> Tensor | np.ndarray | None:
        return self._array(value) if self._is_few(value) else self._found(value)

    def _by_oracle(self, node: ir.Node) -> list[np.ndarray]:
        inputs = {value: concrete(value, self._array(value), int) for value in self._graph.boundary([node])}
        return self._setting.evaluate([node], inputs, node.outputs)

    def _found(self, value: ir.Value) -> Tensor | np.ndarray | None:
        return self._values[value] if value in self._values else self._graph.constant(value)

    def _is_few(self, value: ir.Value) -> bool:
        """Whether it is an input of the island that is small enough to be a size or a flag."""
        return value in self._lowering.stated and prod(self._inputs[str(value.name)].shape) <= dtypes.FEW

    def _is_at_hand(self, value: ir.Value | None) -> bool:
        return value is not None and (self._is_few(value) or isinstance(self._found(value), np.ndarray))

    def _as_symbols(self, name: str) -> np.ndarray:
        """Each fed integer is a size that varies, so that a new value needs no new program."""
        if name not in self._fed_sizes:
            array = np.asarray(self._inputs[name])
            self._fed_sizes[name] = symbols = np.empty(tuple(map(int, self._premises.shapes[name])), object)
            symbols.flat[:] = [self._b.symbols.free(number, is_positive=False) for number in array.ravel().tolist()]
            self._premises.fed_sizes.append(name)
        return self._fed_sizes[name]

    def _array(self, value: ir.Value) -> np.ndarray:
        """A value on the host, its symbols intact."""
        found = self._found(value)
        if isinstance(found, np.ndarray):
            return found
        if found and value.dtype in dtypes.INTEGERS and self._is_few(value) and all(map(hint, found.shape)):
            return self._as_symbols(str(value.name))
        producer = value.producer()
        if producer and producer in self._setting.on_host and value not in self._lowering.stated:
            return self._by_oracle(producer)[producer.outputs.index(value)]
        known = self._b.known(found, pin_inputs=True)
        reason = f"{value.name!r} is computed on the GPU, but is needed to plan the kernel"
        require(known, reason, Cause.NOT_CONSTANT)
        assert known and found
        return np.broadcast_to(known.read(), tuple(map(int, found.shape)))

    def _constant(self, value: ir.Value) -> View:
        graph, memory = self._graph, self._setting.memory  # the view outlives this trace, and must not keep it
        producer = value.producer()
        if producer and producer in graph.deferred and graph.is_tied(producer):
            source = self._constant(graph.reads[producer][0])
            return layout.transpose(source, attributes(producer).get("perm") or range(source.rank)[::-1])
        if value not in memory:
            assert value.dtype and value.shape is not None
            shape, is_gathered = value.shape.numpy(), graph.is_large(value) and graph.is_gathered(value)
            memory[value] = layout.deferred(value.dtype, shape, lambda: np.asarray(graph.constant(value)), is_gathered)
        return memory[value]

    def _tensor(self, value: ir.Value) -> Tensor:
        found = self._values.get(value)
        if isinstance(found, Tensor):
            return found
        if found is None:
            return self._constant(value)
        if found.dtype == object and found.size == 1:
            assert value.dtype
            size = found.item()
            require(-(2**31) <= size < 2**31, dtypes.BEYOND_INT32, Cause.INT64)
            self._b.symbols.entangle(size)
            return replace(layout.integer(size), dtype=value.dtype, shape=found.shape, strides=(0,) * found.ndim)
        return layout.constant(concrete(value, found, int))
