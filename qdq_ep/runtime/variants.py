"""The engines of one model. Fed initializers and the branches of its Ifs each make another graph of it."""

import threading
from collections.abc import Mapping
from typing import Any

from ..graph.graph import Graph, overridable
from ..graph.load import Loaded
from ..graph.tensors import drop_tensors
from ..lowering.branches import Branches
from ..ops.registry import record_of
from .engine import Engine
from .feeds import Checked
from .recent import Recent
from .settings import Settings

_KEPT_OVERRIDES = 8


class _Variant:
    """The model with some initializers fed."""

    def __init__(self, branches: Branches, settings: Settings) -> None:
        self.branches, self._settings = branches, settings
        self.whole = Engine(branches.graph, settings)
        self._lock = threading.Lock()
        self._inlined: dict[Graph, Engine] = {branches.graph: self.whole}
        self._recent = Recent[Engine]()
        has_work = self.whole.device and any(map(record_of, branches.graph.model.graph.all_nodes()))
        self.chooses = bool(has_work and branches.can_choose)
        if not self.chooses or branches.graph.has_doubtful_nodes:
            self.whole.open_cpu_islands()

    @property
    def engines(self) -> list[Engine]:
        return list(dict.fromkeys(list(self._inlined.values())))

    def engine_for(self, inputs: Checked) -> Engine:
        if not self.chooses:
            return self.whole
        self.whole.check_usable()
        graph = self.branches.graph_for(inputs)
        with self._lock:
            if graph not in self._inlined:
                self.whole.check_usable()
                engine = Engine(graph, self._settings, self.whole)
                # Branches that stay on the CPU share one session there, and so their weights.
                self._inlined[graph] = engine if any(island.on_gpu for island in engine.islands) else self.whole
        for idle in self._recent.use(self._inlined[graph]):
            idle.trim()
        return self._inlined[graph]

    def close(self) -> None:
        with self._lock:
            for engine in self.engines:
                engine.close()
        self.branches.release()


class Variants:
    def __init__(self, loaded: Loaded, settings: Settings) -> None:
        self._loaded, self._settings = loaded, settings
        self.overridable = frozenset(str(value.name) for value in overridable(loaded.model))
        self._default = _Variant(Branches(loaded.copy() if self.overridable else loaded), settings)
        self.default, self.chooses_branches = self._default.whole, self._default.chooses
        self._overriding: dict[frozenset[str], _Variant] = {}
        self._lock = threading.Lock()

    @property
    def engines(self) -> list[Engine]:
        return [engine for variant in (self._default, *self._overriding.values()) for engine in variant.engines]

    def _variant_for(self, feed: Mapping[str, Any]) -> _Variant:
        """Initializers are folded and packed as constants, so a feed that overrides some needs a graph of its own."""
        if not self.overridable or not isinstance(feed, Mapping) or not (names := self.overridable.intersection(feed)):
            return self._default
        self.default.check_usable()
        with self._lock:
            if names not in self._overriding:
                self._overriding[names] = _Variant(Branches(self._loaded.copy(), names), self._settings)
                if len(self._overriding) > _KEPT_OVERRIDES:
                    del self._overriding[next(iter(self._overriding))]
            return self._overriding[names]

    def branches_for(self, feed: Mapping[str, Any]) -> Branches:
        return self._variant_for(feed).branches

    def engine_for(self, feed: Mapping[str, Any]) -> tuple[Engine, Checked]:
        variant = self._variant_for(feed)
        inputs = variant.whole.feeds.check(feed)
        return variant.engine_for(inputs), inputs

    def close(self) -> None:
        for variant in (self._default, *self._overriding.values()):
            variant.close()
        drop_tensors(self._loaded.model)
