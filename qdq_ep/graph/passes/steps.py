"""What the tracer follows: an island's nodes, as the passes have left them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..graph import attributes

OURS = "qdq_ep"  # the domain of the steps that passes make


@dataclass(frozen=True, eq=False)
class Step:
    op: tuple[str, str]  # domain and type
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]
    attributes: dict[str, Any]
    stands_for: tuple[ir.Node, ...]
    captures: tuple[ir.Value, ...] = ()  # what only the parts of a compound step read

    @classmethod
    def of(cls, node: ir.Node) -> Step:
        return cls((node.domain, node.op_type), tuple(node.inputs), tuple(node.outputs), attributes(node), (node,))

    @property
    def node(self) -> ir.Node:
        """The one that it is reported as."""
        return self.stands_for[-1]

    @property
    def reads(self) -> list[ir.Value]:
        return [value for value in self.inputs if value] + list(self.captures)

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


class Flow:
    """Who makes and who reads each value."""

    def __init__(self, steps: Sequence[Step], outputs: Collection[ir.Value]) -> None:
        self.producers = {value: step for step in steps for value in step.outputs}
        self._outputs = set(outputs)
        self._readers: dict[ir.Value, list[Step]] = defaultdict(list)
        for step in steps:
            for value in step.reads:
                self._readers[value].append(step)

    def private(self, value: ir.Value | None, *op_types: str, readers: int = 1) -> Step | None:
        """Its producer, if that is one of onnx's `op_types`, and the value goes nowhere but to so many readers."""
        step = self.producers.get(value) if value else None
        if not step or not value or step.op[0] or step.op[1] not in op_types or value in self._outputs:
            return None
        return step if len(self._readers[value]) == readers else None


def chain_to(
    value: ir.Value | None, link: Callable[[ir.Value], Step | None], is_first: Callable[[Step], bool], longest: int
) -> list[Step] | None:
    """The steps from a first one to this value. `link` gives the producer of a value, if a chain may go through it."""
    step = link(value) if value and longest else None
    if not step:
        return None
    if is_first(step):
        return [step]
    earlier = next(filter(None, (chain_to(source, link, is_first, longest - 1) for source in step.inputs)), None)
    return earlier and [*earlier, step]


def compound(op: tuple[str, str], parts: Sequence[Step], inputs: Sequence[ir.Value | None], **given: Any) -> Step:
    """One step that lowers its `parts` itself, with no rounding between them."""
    known = {*inputs, *(value for part in parts for value in part.outputs)}
    captures = tuple(dict.fromkeys(value for part in parts for value in part.reads if value not in known))
    nodes = tuple(node for part in parts for node in part.stands_for)
    return Step(op, tuple(inputs), parts[-1].outputs, {"parts": tuple(parts), **given}, nodes, captures)
