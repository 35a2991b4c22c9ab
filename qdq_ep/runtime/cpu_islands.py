"""An engine's CPU islands: their options, and which of them get a thread pool."""

import functools
import re
import threading
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import onnx_ir as ir
import onnxruntime

from ..cpu.island import CpuIsland
from ..cpu.saturation import may_saturate
from ..graph.graph import Graph, is_op, is_random, subgraphs
from ..graph.partition import Island
from ..graph.weights import return_freed_memory
from ..ort.options import UNIT_FUSION, options_among, safe_options
from .settings import Settings

_MOST_THREAD_POOLS = 256
_HEAVY_ELEMENTS = 1 << 17  # of inputs
_HEAVY_SECONDS = 5e-4  # on one thread, twice in a row
_HEAVY_WEIGHT_BYTES = 128 << 10
_USES_EVERY_WEIGHT = re.compile(r"Conv|Mat[Mm]ul|Gemm|Einsum|LSTM|GRU|RNN|MoE|^Q?Attention|DequantizeLinear")


def _is_large(values: Iterable[Any]) -> bool:
    return sum([getattr(value, "size", 0) for value in values]) >= _HEAVY_ELEMENTS


def _on_cpu(island: Island) -> Island:
    """One that `auto` gives back as it is shares its onnxruntime sessions with the island that it becomes."""
    return replace(island, on_gpu=False) if island.on_gpu else island


def _identity(graph: Graph, island: Island) -> Hashable:
    """Equal for islands of different branches' graphs that compute the same. Those graphs share their tensors."""

    def tensor(value: ir.Value) -> Hashable:
        assert value.const_value is not None
        if graph.is_large(value) or value.dtype == ir.DataType.STRING:
            return id(value.const_value)
        return value.dtype, str(value.shape), value.const_value.tobytes()

    read = (value for node in island.nodes for value in graph.reads[node] if graph.is_constant(value))
    nodes = [*graph.ancestors(list(read), graph.is_constant), *island.nodes]
    return (
        tuple(tensor(value) for node in nodes for value in graph.reads[node] if value.const_value is not None),
        tuple(ir.serde.serialize_node(node).SerializeToString() for node in nodes if not is_op(node, "Constant")),
        tuple((value.name, value.dtype, str(value.shape)) for value in (*island.inputs, *island.outputs)),
    )


class CpuIslands:
    """Each pool is a thread for every core, so a small island has none, until its runs show it to be heavy."""

    def __init__(self, graph: Graph, settings: Settings, splits_units: bool, others: CpuIslands | None) -> None:
        """`others` are those of the model before its branches were chosen."""
        self._graph, self._settings, self._splits_units = graph, settings, splits_units
        self._lock = threading.Lock()
        self._open: dict[Island, CpuIsland] = {}
        self._outgrown: list[CpuIsland] = []  # a profile needs their sessions until it ends
        self._was_slow: set[Island] = set()  # in their latest run
        self._is_a_branch = others is not None
        self._among_branches: WeakValueDictionary[Hashable, CpuIsland] = (
            others._among_branches if others else WeakValueDictionary()
        )

    @property
    def opened(self) -> list[CpuIsland]:
        return [*self._outgrown, *self._open.values()]

    @functools.cached_property
    def _saturates(self) -> bool:
        return may_saturate(self._graph)

    def _needs_a_pool_at_once(self, island: Island) -> bool:
        """A table that is only looked into is no work. Opening a session again would restart its random numbers."""
        nodes = (node for node in island.nodes if subgraphs(node) or _USES_EVERY_WEIGHT.search(node.op_type))
        return self._graph.weight_bytes(nodes) >= _HEAVY_WEIGHT_BYTES or any(map(is_random, island.nodes))

    def _widens_weights(self, island: Island) -> bool:
        """Whether it dequantizes large weights for float work, which onnxruntime then does on every run."""
        graph, inside = self._graph, set(island.nodes)
        weights = [node for node in island.nodes if graph.is_weight(node) and graph.is_large(graph.reads[node][0])]
        readers = (user for node in weights for user in graph.users[node.outputs[0]] if user in inside)
        sources = (graph.reads[reader][0].producer() for reader in readers)
        return any(source not in inside or not is_op(source, "DequantizeLinear") for source in sources)

    def _make(self, island: Island, is_heavy: bool, is_alone: bool) -> CpuIsland:
        settings, disabled = self._settings, list(self._settings.disabled_optimizers)
        if is_alone or settings.options:
            options = safe_options(settings.options, self._saturates)
        else:
            options = options_among(self._saturates, self._widens_weights(island))
        disabled += [UNIT_FUSION] * self._splits_units  # half a unit is slower than none
        threaded = is_alone or options.intra_op_num_threads > 0 or (is_heavy and self._may_start_a_pool)
        made = CpuIsland(self._graph, island.nodes, island.outputs, options, settings.providers, threaded, disabled)
        if self._is_a_branch and self._graph.weight_bytes(island.nodes) >= _HEAVY_WEIGHT_BYTES:
            return self._among_branches.setdefault((_identity(self._graph, island), threaded), made)
        return made

    @property
    def _may_start_a_pool(self) -> bool:
        return sum(island.threaded for island in list(self._open.values())) < _MOST_THREAD_POOLS

    def get(self, island: Island, is_alone: bool) -> CpuIsland:
        """`is_alone` says that no other island runs beside it, so that it can be set up as onnxruntime would be."""
        island = _on_cpu(island)
        if found := self._open.get(island):
            return found
        with self._lock:
            if island not in self._open:
                self._open[island] = self._make(island, self._needs_a_pool_at_once(island), is_alone)
            return self._open[island]

    def _with_a_pool(self, island: Island, small: CpuIsland) -> CpuIsland:
        with self._lock:
            if self._open.get(island) is small and self._may_start_a_pool:
                self._outgrown += [small] * bool(self._settings.profiler)
                self._open[island] = self._make(island, is_heavy=True, is_alone=False)
            return self._open.get(island, small)

    def run(
        self, island: Island, inputs: Sequence[Any], run_options: onnxruntime.RunOptions | None, is_alone: bool
    ) -> list[Any]:
        opened = self.get(island := _on_cpu(island), is_alone)
        if not opened.threaded and _is_large(inputs):
            opened = self._with_a_pool(island, opened)
        start = time.perf_counter()
        results = opened.run(dict(zip(opened.inputs, inputs)), run_options)
        if opened.threaded or time.perf_counter() - start < _HEAVY_SECONDS:
            self._was_slow.discard(island)
        elif island in self._was_slow:
            self._with_a_pool(island, opened)
        else:
            self._was_slow.add(island)
        return results

    def keep_only(self, islands: Sequence[Island]) -> None:
        if others := {*self._open}.difference(map(_on_cpu, islands)):
            for island in others:
                self._open.pop(island, None)
            return_freed_memory()
