"""The islands to run for some outputs and a family of inputs, once `auto` has given some back to the CPU."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from ..errors import Reason
from ..gpu.resident import GpuArray
from ..graph.graph import Graph
from ..graph.partition import Island, pruned
from ..lowering.claims import Claims

_REMEMBERED_FAMILIES = 1024
_MOST_SELECTIONS = 64
_RETRY_GROWTH = 2  # how much larger the inputs must be for a heavy model to try the GPU again


@dataclass
class Route:
    islands: list[Island]
    declined: dict[ir.Node, Reason] = field(default_factory=dict)
    is_settled: bool = False


@functools.lru_cache(maxsize=_REMEMBERED_FAMILIES)
def size_class(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The same for shapes whose sizes round up to the same powers of two."""
    return tuple(size and (2 * size - 1).bit_length() for size in shape)


class Family(NamedTuple):
    """Runs that cost about the same: each size within a power of two, and the same values on the GPU."""

    sizes: tuple[tuple[int, ...], ...]  # the bits of each
    resident: tuple[bool, ...]
    kept: tuple[str, ...]

    @classmethod
    def of(cls, inputs: Collection[Any], kept: Iterable[str]) -> Family:
        sizes = [size_class(getattr(x, "shape", ())) for x in inputs]
        return cls(tuple(sizes), tuple([type(x) is GpuArray for x in inputs]), tuple(kept))

    @property
    def _most_elements(self) -> int:
        return sum(1 << (sum(bits) - len(bits)) for bits in self.sizes if all(bits))

    def outgrows(self, other: Family) -> bool:
        is_larger = self._most_elements > _RETRY_GROWTH * other._most_elements
        return is_larger or sum(self.resident) + len(self.kept) > sum(other.resident) + len(other.kept)


class Selection:
    """The routes to some outputs."""

    def __init__(self, outputs: frozenset[ir.Value], first: Route) -> None:
        self.outputs, self.first = outputs, first
        self.known: dict[Family, Route] = {}
        self.partitions: dict[frozenset[ir.Node], list[Island]] = {frozenset(): first.islands}
        self.whole: tuple[Route, Family] | None = None  # a heavy model on the CPU, and the inputs that sent it there

    @property
    def gpu_islands(self) -> set[Island]:
        return {island for islands in list(self.partitions.values()) for island in islands if island.on_gpu}


class Routes:
    """What is given back joins the CPU islands around it, so that onnxruntime can fuse across them.

    The joined islands hold their weights a second time. So a heavy model is joined only if all of it goes to the CPU,
    and then in place of its parts: `keep_only` closes the others.
    """

    def __init__(
        self, graph: Graph, islands: list[Island], claims: Claims | None, is_heavy: bool,
        keep_only: Callable[[Sequence[Island]], None],
    ) -> None:  # fmt: skip
        """Without `claims` nothing is given back."""
        self._graph, self._islands, self._claims = graph, islands, claims
        self.is_heavy, self._keep_only = is_heavy, keep_only
        self._lock = threading.Lock()
        self._selections: dict[frozenset[ir.Value], Selection] = {}
        self._everything = frozenset(claims.claimed if claims else ())
        self._has_used_the_gpu = False
        self._is_joined = False  # whether a heavy model is open on the CPU as a whole, and not in parts

    def select(self, outputs: Iterable[ir.Value]) -> Selection:
        """Once there are many selections, a further one computes all outputs."""
        if found := self._selections.get(wanted := frozenset(outputs)):
            return found
        wanted = wanted if len(self._selections) < _MOST_SELECTIONS else frozenset(self._graph.outputs)
        islands = pruned(self._graph, self._islands, wanted) if wanted not in self._selections else []
        is_settled = not self._claims or not any(island.on_gpu for island in islands)
        return self._selections.setdefault(wanted, Selection(wanted, Route(islands, is_settled=is_settled)))

    def find(self, selection: Selection, inputs: Collection[Any], kept: Iterable[str]) -> Route:
        """If it is not settled, run it, and then call `settle`."""
        if selection.first.is_settled:
            return self._in_the_joined_model(selection) if self._is_joined else selection.first
        family = Family.of(inputs, kept)
        if found := selection.known.get(family):
            return found
        with self._lock:
            if selection.whole and self._is_joined and not family.outgrows(selection.whole[1]):
                return selection.whole[0]
            if self._is_joined:
                self._is_joined = False
                self._keep_only(self._islands)
        return selection.first

    def _in_the_joined_model(self, selection: Selection) -> Route:
        return Route(self._joined(selection, self._everything), is_settled=True)

    def settle(
        self, selection: Selection, family: Family, declined: dict[ir.Node, Reason], on_gpu: Collection[ir.Node]
    ) -> None:
        graph, outputs, everything = self._graph, selection.outputs, self._everything
        with self._lock:
            self._has_used_the_gpu |= bool(on_gpu)
            if self.is_heavy and declined and not self._has_used_the_gpu:
                selection.whole = Route(self._joined(selection, everything), declined, True), family
                self._is_joined = True
                self._keep_only(selection.whole[0].islands)
                return
            if self.is_heavy:
                idle = (island for island in self._islands if not any(node in on_gpu for node in island.nodes))
                given_back = {island for island in idle if any(node in declined for node in island.nodes)}
                parts = [replace(part, on_gpu=False) if part in given_back else part for part in self._islands]
                islands = pruned(graph, parts, outputs)
                self._keep_only(self._islands)
            else:
                islands = self._joined(selection, everything if declined and not on_gpu else frozenset(declined))
            if len(selection.known) >= _REMEMBERED_FAMILIES:
                del selection.known[next(iter(selection.known))]
            selection.known[family] = Route(islands, declined, is_settled=True)

    def _joined(self, selection: Selection, declined: frozenset[ir.Node]) -> list[Island]:
        assert self._claims
        if declined not in selection.partitions:
            selection.partitions[declined] = pruned(self._graph, self._claims.islands(declined), selection.outputs)
        return selection.partitions[declined]
