"""The islands to run for some outputs and a family of inputs, once `auto` has given some back to the CPU."""

import functools
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx_ir as ir

from ..errors import Reason
from ..gpu.resident import GpuArray
from ..graph.partition import Island

_REMEMBERED_FAMILIES = 1024
_RETRY_GROWTH = 2  # how much larger the inputs must be for a heavy model to try the GPU again


@dataclass
class Route:
    islands: list[Island]
    declined: dict[ir.Node, Reason] = field(default_factory=dict)
    is_settled: bool = False


@functools.lru_cache(maxsize=_REMEMBERED_FAMILIES)
def _bits(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size and (2 * size - 1).bit_length() for size in shape)


class Family(NamedTuple):
    """Runs that cost about the same: each size within a power of two, and the same values on the GPU."""

    sizes: tuple[tuple[int, ...], ...]  # the bits of each
    resident: tuple[bool, ...]
    kept: tuple[str, ...]

    @classmethod
    def of(cls, inputs: Collection[Any], kept: Iterable[str]) -> "Family":
        sizes = [_bits(getattr(x, "shape", ())) for x in inputs]
        return cls(tuple(sizes), tuple([type(x) is GpuArray for x in inputs]), tuple(kept))

    @property
    def most_elements(self) -> int:
        return sum(1 << (sum(bits) - len(bits)) for bits in self.sizes if all(bits))


class Routes:
    """What is given back joins the CPU islands around it, so that onnxruntime can fuse across them.

    The joined islands hold their weights a second time. So a heavy model is joined only if all of it goes to the CPU,
    and then in place of its parts: `keep_only` closes the others.
    """

    def __init__(
        self, first: Route, without: Callable[[Collection[ir.Node] | None], list[Island]], is_heavy: bool,
        keep_only: Callable[[Sequence[Island]], None],
    ) -> None:  # fmt: skip
        """`without` gives the islands with some nodes off the GPU, or with all of them."""
        self._first, self._without, self._keep_only = first, without, keep_only
        self._is_heavy = is_heavy and len(first.islands) > 1
        self._lock = threading.Lock()
        self._known: dict[Family, Route] = {}
        self._partitions: dict[frozenset[ir.Node] | None, list[Island]] = {frozenset(): first.islands}
        self._whole: tuple[Route, int] | None = None  # a heavy model on the CPU, and the most elements that it serves
        self._has_used_the_gpu = False

    def find(self, inputs: Collection[Any], kept: Iterable[str]) -> Route:
        """If it is not settled, run it, and then call `settle`."""
        if self._first.is_settled:
            return self._first
        family = Family.of(inputs, kept)
        if found := self._known.get(family):
            return found
        with self._lock:
            if self._whole and family.most_elements <= self._whole[1]:
                return self._whole[0]
            if self._whole:
                self._whole = None
                self._keep_only(self._first.islands)
        return self._first

    def settle(self, family: Family, declined: dict[ir.Node, Reason], has_used_the_gpu: bool) -> None:
        with self._lock:
            self._has_used_the_gpu |= has_used_the_gpu
            if self._is_heavy and declined and not self._has_used_the_gpu:
                self._whole = Route(self._joined(None), declined, True), _RETRY_GROWTH * family.most_elements
                self._keep_only(self._whole[0].islands)
                return
            if self._is_heavy:
                stays = [island.on_gpu and island.nodes[-1] not in declined for island in self._first.islands]
                islands = [replace(island, on_gpu=on_gpu) for island, on_gpu in zip(self._first.islands, stays)]
            else:
                islands = self._joined(frozenset(declined) if has_used_the_gpu or not declined else None)
            if len(self._known) >= _REMEMBERED_FAMILIES:
                del self._known[next(iter(self._known))]
            self._known[family] = Route(islands, declined, is_settled=True)

    def _joined(self, declined: frozenset[ir.Node] | None) -> list[Island]:
        if declined not in self._partitions:
            self._partitions[declined] = self._without(declined)
        return self._partitions[declined]
