"""What a trace of an island leaves: its program or its refusal, and the inputs for which that holds."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..compiler.dims import Dim, Shape, quotient, same
from ..compiler.program import Plan, Program
from ..errors import Reason
from ..graph.partition import Island
from ..graph.passes.steps import Step


class Caches(NamedTuple):
    """Names of inputs, as `Input` has them."""

    continued: frozenset[str] = frozenset()
    by_position: frozenset[str] = frozenset()


NO_CACHES = Caches()


@dataclass
class Premises:
    """What a trace took from the inputs."""

    shapes: dict[str, Shape]
    fed_sizes: list[str]  # the inputs whose elements are symbols
    pinned: dict[str, np.ndarray]  # those whose very values shaped it
    caches: Caches

    @property
    def reads_values(self) -> bool:
        return bool(self.fed_sizes or self.pinned)

    @functools.cached_property
    def _alike(self) -> list[tuple[Shape, list[str]]]:
        """The inputs of each shape, of which a decoder has many."""
        groups: dict[str, tuple[Shape, list[str]]] = {}
        for name, shape in self.shapes.items():
            groups.setdefault(repr(shape), (shape, []))[1].append(name)
        return list(groups.values())

    def values_hold(self, inputs: Mapping[str, Any]) -> bool:
        pinned = self.pinned.items()
        return not pinned or all(np.asarray(inputs[name]).tobytes() == array.tobytes() for name, array in pinned)

    def free_sizes(self, inputs: Mapping[str, Any]) -> list[int] | None:
        """None where these inputs are of another form."""
        free: dict[int, int] = {}
        for expected, names in self._alike:
            shape, *others = {inputs[name].shape for name in names}
            if others or len(shape) != len(expected):
                return None
            for size, traced in zip(shape, expected):
                if not isinstance(traced, Dim):
                    if size != traced:
                        return None
                elif not size or free.setdefault(id(traced), size) != size:
                    return None
        fed = [number for name in self.fed_sizes for number in np.asarray(inputs[name]).ravel().tolist()]
        return [*free.values(), *fed] if self.values_hold(inputs) else None


@dataclass
class Refused:
    premises: Premises
    guards: Callable[..., Sequence[int] | None]  # of the free sizes; None where one fails
    reason: Reason


@dataclass
class Traced:
    premises: Premises
    program: Program
    host_outputs: dict[ir.Value, np.ndarray]  # they may hold symbols
    stored: set[ir.Value]  # the values that lie in memory between kernels
    taken_apart: set[ir.Value]  # those that kernels read as codes, or pack ahead as parts of constants
    static: dict[str | None, list[int | None]]  # the sizes of each tensor that were baked in
    on_host: set[ir.Node]
    batched: frozenset[str]  # the inputs to cut if the batch can run in pieces; else empty
    oversize: bool

    def host_results(self, plan: Plan) -> dict[str, np.ndarray]:
        return {str(value.name): concrete(value, array, plan.size) for value, array in self.host_outputs.items()}


def concrete(value: ir.Value, array: np.ndarray, number: Callable[[Any], int]) -> np.ndarray:
    """A new array, with a number for each symbol."""
    if array.dtype != object or value.dtype in (None, ir.DataType.STRING):
        return array.copy()
    assert value.dtype
    return np.array([*map(number, array.flat)], value.dtype.numpy()).reshape(array.shape)


def batched_inputs(island: Island, steps: Sequence[Step], shapes: Mapping[ir.Value, Shape]) -> frozenset[str]:
    """The batch can run in pieces if every value that depends on it keeps it as its outermost axis, and only there."""
    leading = (shapes[value][0] for value in island.inputs if shapes[value])
    batch = next((size for size in leading if isinstance(size, Dim)), None)
    if batch is None or batch.symbols.is_entangled(batch):
        return frozenset()
    roots = batch.symbols.roots
    batched: set[ir.Value] = set()
    producers = {value: step for step in steps for value in step.outputs}
    for value, shape in shapes.items():
        rows = quotient(shape[0], batch) if shape else None
        others = shape if rows is None else (rows, *shape[1:])
        loses_batch = rows is None and value in producers and batched.intersection(producers[value].reads)
        if loses_batch or any(roots(size) & roots(batch) for size in others):
            return frozenset()
        if rows is not None:
            batched.add(value)
    inputs = batched.intersection(island.inputs)
    if not all(value in batched and same(shapes[value][0], batch) for value in (*inputs, *island.outputs)):
        return frozenset()
    return frozenset(str(value.name) for value in inputs)
