"""The programs of one island, and their plans: found for the inputs, or else traced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..compiler.program import Plan
from ..dtypes import FEW
from ..errors import Declined
from .island import Lowering
from .traced import NO_CACHES, Caches, Refused, Traced
from .tracer import trace

_KEPT_TRACES = 32
_KEPT_PLANS = 512


class Planned(NamedTuple):
    traced: Traced
    plan: Plan


def _apply(traced: Traced | Refused, inputs: Mapping[str, Any], caches: Caches) -> Planned | Refused | None:
    free = traced.premises.free_sizes(inputs) if traced.premises.caches == caches else None
    if free is None:
        return None
    if isinstance(traced, Refused):
        return None if traced.guards(*free) is None else traced
    plan = traced.program.plan(free)
    return Planned(traced, plan) if plan else None


def _source(found: Planned | Refused) -> Traced | Refused:
    return found.traced if isinstance(found, Planned) else found


class Programs:
    """Not thread-safe."""

    def __init__(self, lowering: Lowering, on_the_host: bool = False) -> None:
        self.lowering, self._on_the_host = lowering, on_the_host
        self.traces: list[Traced | Refused] = []
        self._plans: dict[tuple, Planned | Refused] = {}
        self._read: dict[str, None] = {}  # the small inputs whose values some trace has read

    def _key(self, inputs: Mapping[str, Any]) -> tuple:
        try:
            return *[x.shape for x in inputs.values()], *[np.asarray(inputs[name]).tobytes() for name in self._read]
        except AttributeError:
            raise Declined("one of its inputs is not a tensor") from None

    def plan(self, inputs: Mapping[str, Any], caches: Caches = NO_CACHES) -> Planned:
        """Raises Declined if no kernel serves these inputs."""
        found = self._plans.get((caches, self._key(inputs)))
        if found is None or not _source(found).premises.values_hold(inputs):
            known = (_apply(traced, inputs, caches) for traced in reversed(self.traces))
            found = next(filter(None, known), None) or self._trace(inputs, caches)
            self._plans[caches, self._key(inputs)] = found
            if len(self._plans) > _KEPT_PLANS:
                del self._plans[next(iter(self._plans))]
        if isinstance(found, Refused):
            raise Declined(*found.reason)
        return found

    def _trace(self, inputs: Mapping[str, Any], caches: Caches) -> Planned | Refused:
        for name, array in inputs.items():
            if array.dtype.kind in "OUS":
                raise Declined(f"its input {name!r} is not a tensor of numbers")
        traced = trace(self.lowering, inputs, caches, self._on_the_host)
        small = [name for name, array in traced.premises.pinned.items() if array.size <= FEW]
        self._read |= dict.fromkeys([*traced.premises.fed_sizes, *small])
        self.traces.append(traced)
        if len(self.traces) > _KEPT_TRACES:
            oldest = self.traces.pop(0)
            self._plans = {key: found for key, found in self._plans.items() if _source(found) is not oldest}
        found = _apply(traced, inputs, caches)
        assert found
        return found
