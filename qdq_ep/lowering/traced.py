"""What a trace of an island leaves: its program, and when that applies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ..compiler.dims import Dim, Shape, quotient, same
from ..compiler.program import Plan, Program
from ..graph.graph import Graph
from ..graph.partition import Island


@dataclass
class Traced:
    """A program, with what must hold of the inputs for it to apply."""

    program: Program
    shapes: dict[str, Shape]  # of the inputs
    pinned: dict[str, np.ndarray]
    host_outputs: dict[str, np.ndarray]
    stored: set[ir.Value]  # the values that lie in memory between kernels
    taken_apart: set[ir.Value]  # those that kernels read as codes, or pack ahead as parts of constants
    static: dict[ir.Value, list[int | None]]  # the sizes of each tensor that were baked in
    on_host: set[ir.Node]
    batched: frozenset[str]  # the inputs to cut if the batch can run in pieces; else empty
    oversize: bool

    def plan(self, shapes: Mapping[str, tuple[int, ...]]) -> Plan | None:
        free: dict[int, int] = {}
        for name, expected in self.shapes.items():
            if len(shapes[name]) != len(expected):
                return None
            for size, traced in zip(shapes[name], expected):
                if not isinstance(traced, Dim):
                    if size != traced:
                        return None
                elif not size or free.setdefault(id(traced), size) != size:
                    return None
        return self.program.plan(list(free.values()))

    def holds_for(self, inputs: Mapping[str, Any]) -> bool:
        return all(np.asarray(inputs[name]).tobytes() == array.tobytes() for name, array in self.pinned.items())


def batched_inputs(graph: Graph, island: Island, shapes: Mapping[ir.Value, Shape]) -> frozenset[str]:
    """The batch can run in pieces if every value that depends on it keeps it as its outermost axis, and only there."""
    leading = (shapes[value][0] for value in island.inputs if shapes[value])
    batch = next((size for size in leading if isinstance(size, Dim)), None)
    if batch is None or batch.symbols.is_entangled(batch):
        return frozenset()
    roots = batch.symbols.roots
    batched: set[ir.Value] = set()
    for value, shape in shapes.items():
        rows = quotient(shape[0], batch) if shape else None
        others = shape if rows is None else (rows, *shape[1:])
        producer = None if value in island.inputs else value.producer()
        loses_batch = rows is None and producer and batched.intersection(graph.reads[producer])
        if loses_batch or any(roots(size) & roots(batch) for size in others):
            return frozenset()
        if rows is not None:
            batched.add(value)
    inputs = batched.intersection(island.inputs)
    if not all(value in batched and same(shapes[value][0], batch) for value in (*inputs, *island.outputs)):
        return frozenset()
    return frozenset(str(value.name) for value in inputs)
