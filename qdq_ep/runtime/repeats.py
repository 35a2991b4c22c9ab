"""A run of one GPU island again, for arrays of the very same shapes, with nothing left to decide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..compiler.program import Plan
from ..errors import Declined, GpuFault
from ..gpu.edges import Edges, Kept
from ..gpu.interrupts import deferred_interrupts
from ..gpu.runner import NONE_KEPT, Piece
from .engine import Engine, Latest, quantizes_an_input
from .gpu_island import GpuIsland


def _with_codes(engine: Engine, quantized: Mapping[str, ir.Value], feed: Mapping[str, Any]) -> Mapping[str, Any]:
    codes = {name: engine.quantized_inputs.pending(value, feed[str(value.name)]) for name, value in quantized.items()}
    return {**feed, **codes}


@dataclass(frozen=True)
class Repeat:
    engine: Engine
    latest: Latest
    island: GpuIsland
    plan: Plan
    quantized: dict[str, ir.Value]  # the inputs that cross as codes, by the names of those
    outputs: list[str]
    kept: Kept
    edges: Edges | None  # if it keeps anything, which it then updates in place

    @classmethod
    def of(
        cls,
        engine: Engine,
        latest: Latest,
        names: Sequence[str] | None,
        feed: Mapping[str, Any],
        kept: Kept = NONE_KEPT,
    ) -> Repeat | None:
        """`latest` may be another thread's run, so only its islands are taken from it."""
        *others, (island, served, _) = latest.steps
        if not served or served.traced.premises.reads_values or len(served.pieces) > 1:
            return None
        if not latest.route.is_settled or engine.settings.profiler:
            return None
        if not all(quantizes_an_input(step.island, latest.refused) for step in others):
            return None
        quantized = {str(step.island.outputs[0].name): step.island.inputs[0] for step in others}
        on_gpu, arrays = engine.gpu_island(island), _with_codes(engine, quantized, feed)
        try:
            inputs = {str(value.name): arrays[str(value.name)] for value in island.inputs}
            traced, pieces = on_gpu.prepare(inputs, bool(kept), kept)
        except Declined:
            return None
        outputs = [str(value.name) for value in engine.outputs(names)]
        if len(pieces) > 1 or traced.premises.reads_values or not traced.program.outputs.keys() >= set(outputs):
            return None
        with on_gpu.lock:
            edges = Edges(on_gpu.device, on_gpu.runner.memory, *pieces[0], kept) if kept else None
        return cls(engine, latest, on_gpu, pieces[0].plan, quantized, outputs, kept, edges)

    def run(self, feed: Mapping[str, Any]) -> list[Any] | None:
        """None leaves the call to the engine: it has run since, or it must deal with what goes wrong."""
        if self.engine.latest is not self.latest:
            return None
        self.engine.check_usable()
        inputs = _with_codes(self.engine, self.quantized, feed) if self.quantized else feed
        try:
            with deferred_interrupts(), self.island.lock:
                results = self.island.runner.run([Piece(self.plan, inputs)], self.kept, self.edges)
        except Declined, GpuFault:
            return None
        return [results[name] for name in self.outputs]
