"""What the tracer follows: an island's nodes, as the passes have left them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..graph import attributes


@dataclass(frozen=True, eq=False)
class Step:
    op: tuple[str, str]  # domain and type
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]
    attributes: dict[str, Any]
    stands_for: tuple[ir.Node, ...]

    @classmethod
    def of(cls, node: ir.Node) -> "Step":
        return cls((node.domain, node.op_type), tuple(node.inputs), tuple(node.outputs), attributes(node), (node,))

    @property
    def node(self) -> ir.Node:
        """The one that it is reported as."""
        return self.stands_for[-1]

    @property
    def reads(self) -> list[ir.Value]:
        return [value for value in self.inputs if value]

    @property
    def reads_only_shapes(self) -> bool:
        return self.op in (("", "Shape"), ("", "Size"))


def drop_unread(steps: Sequence[Step], outputs: Iterable[ir.Value]) -> list[Step]:
    live, kept = set(outputs), []
    for step in reversed(steps):
        if live.intersection(step.outputs):
            kept.append(step)
            live.update(step.reads)
    return kept[::-1]
