"""The islands to run for each set of input shapes, once `auto` has given some back to the CPU."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import onnx_ir as ir

from ..graph.partition import Island
from ..lowering.claims import Claims

Shapes = tuple[tuple[int, ...] | None, ...]

_REMEMBERED_SHAPES = 1024
_RETRY_GROWTH = 2  # how much larger the inputs must be for a heavy model to try the GPU again


@dataclass
class Route:
    islands: list[Island]
    declined: dict[ir.Node, str] = field(default_factory=dict)
    is_settled: bool = False


def _elements(shapes: Shapes) -> int:
    return sum(prod(shape) for shape in shapes if shape is not None)


class Routes:
    """What is given back joins the CPU islands around it, so that onnxruntime can fuse across them.

    The joined islands hold their weights a second time. So a heavy model is joined only if all of it goes to the CPU,
    and then in place of its parts: `keep_only` closes the others.
    """

    def __init__(self, first: Route, claims: Claims, is_heavy: bool, keep_only: Callable[[Route], None]) -> None:
        self._first, self._claims, self._keep_only = first, claims, keep_only
        self._is_heavy = is_heavy and len(first.islands) > 1
        self._lock = threading.Lock()
        self._known: dict[Shapes, Route] = {}
        self._partitions: dict[frozenset[ir.Node], list[Island]] = {}
        self._whole: tuple[Route, int] | None = None  # a heavy model on the CPU, and the most elements that it serves
        self._has_used_the_gpu = False

    def find(self, shapes: Shapes) -> Route:
        """If it is not settled, run it, and then call `settle`."""
        if found := self._known.get(shapes):
            return found
        with self._lock:
            if self._whole and _elements(shapes) <= self._whole[1]:
                return self._whole[0]
            if self._whole:
                self._whole = None
                self._keep_only(self._first)
        return self._first

    def settle(self, shapes: Shapes, given_back: Mapping[Island, str], on_gpu: Collection[Island]) -> None:
        declined = {node: reason for island, reason in given_back.items() for node in island.nodes}
        for node in (node for island in on_gpu for node in island.nodes):
            declined.pop(node, None)
        with self._lock:
            self._has_used_the_gpu |= bool(on_gpu)
            if self._is_heavy and not self._has_used_the_gpu:
                self._whole = Route(self._joined(declined), declined, True), _RETRY_GROWTH * _elements(shapes)
                self._keep_only(self._whole[0])
                return
            if self._is_heavy:
                islands = [replace(i, on_gpu=False) if i in given_back else i for i in self._first.islands]
            else:
                islands = self._joined(declined)
            if len(self._known) >= _REMEMBERED_SHAPES:
                del self._known[next(iter(self._known))]
            self._known[shapes] = Route(islands, declined, is_settled=True)

    def _joined(self, declined: Collection[ir.Node]) -> list[Island]:
        key = frozenset(declined)
        if key not in self._partitions:
            self._partitions[key] = self._claims.islands(key) if key else self._first.islands
        return self._partitions[key]
