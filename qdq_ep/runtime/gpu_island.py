"""An island on the GPU: plans each run, and cuts large batches into pieces."""

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..compiler.kernel import Dispatch
from ..compiler.program import Plan
from ..compiler.target import Assumption
from ..dtypes import FLOAT16
from ..errors import Cause, Declined
from ..gpu.assumptions import broken_assumptions
from ..gpu.calibration import calibration
from ..gpu.device import Device
from ..gpu.edges import Kept, Rebound
from ..gpu.host_threads import PendingCodes
from ..gpu.resident import GpuArray
from ..gpu.runner import NONE_KEPT, Piece, Runner
from ..graph.partition import Island
from ..lowering.island import Lowering, Setting
from ..lowering.programs import Programs
from ..lowering.traced import NO_CACHES, Caches, Traced

# A piece's upload overlaps with the computing of the one before. But small pieces leave the GPU idle, and each costs
# the host an encoding, so cutting pays only where computing takes much longer than uploading.
_OPERATIONS_PER_BYTE = 4000
_PIECE_BYTES = 16 << 20
_MOST_OVERLAPPED_PIECES = 4


class Run(NamedTuple):
    """How an island runs on some inputs."""

    traced: Traced
    pieces: list[Piece]

    @property
    def dispatches(self) -> tuple[Dispatch, ...]:
        return self.pieces[0].plan.dispatches

    def without_inputs(self) -> Run:
        """Enough for a report, which must not keep the caller's arrays alive."""
        return Run(self.traced, [Piece(piece.plan, {}) for piece in self.pieces])


def _overlapped_pieces(plan: Plan, inputs: list[Any]) -> int:
    upload = sum(array.nbytes for array in inputs if isinstance(array, np.ndarray | PendingCodes))
    count = min(upload // _PIECE_BYTES, _MOST_OVERLAPPED_PIECES)
    return count if count > 1 and plan.operations >= _OPERATIONS_PER_BYTE * upload else 1


def _may_take_halves(node: ir.Node) -> bool:
    return "accuracy_level" in node.attributes


class GpuIsland:
    def __init__(self, setting: Setting, island: Island, device: Device) -> None:
        self.island, self.device = island, device
        values = (value for node in island.nodes for value in (*setting.graph.reads[node], *node.outputs))
        has_halves = any(value.dtype == FLOAT16 for value in values) or any(map(_may_take_halves, island.nodes))
        ieee_half = has_halves and calibration(device).has_ieee_half
        shapes = () if Assumption.MATRICES in broken_assumptions(device) else device.target.matrix_shapes
        target = device.target._replace(ieee_half=ieee_half, matrix_shapes=shapes, winners=device.winners())
        self.programs = Programs(Lowering(setting, island, target))
        self.runner = Runner(device)
        self.lock = threading.RLock()

    def _cut(self, inputs: Mapping[str, Any], batched: frozenset[str], rows: int) -> Run | None:
        """None unless every piece fits the adapter and keeps its rows apart."""
        arrays = {name: x if isinstance(x := inputs[name], PendingCodes) else np.asarray(x) for name in batched}
        starts = range(0, arrays[min(batched)].shape[0], rows)
        parts = [{**inputs, **{name: array[at : at + rows] for name, array in arrays.items()}} for at in starts]
        planned = [self.programs.plan(part) for part in parts]
        if any(traced.oversize or traced.batched != batched for traced, _ in planned):
            return None
        return Run(planned[0].traced, [Piece(plan, part) for (_, plan), part in zip(planned, parts)])

    def _caches(self, inputs: Mapping[str, Any], kept: Kept) -> Caches:
        continued = [
            past
            for name, (past, is_updated) in self.programs.lowering.caches.items()
            if name in kept and (not is_updated or (type(target := kept[name]) is Rebound and target.input == past))
        ]
        by_position = [name for name, x in inputs.items() if type(x) is GpuArray and x.by_position]
        return Caches(frozenset(continued), frozenset(by_position)) if continued or by_position else NO_CACHES

    def prepare(self, inputs: Mapping[str, Any], whole: bool = False, kept: Kept = NONE_KEPT) -> Run:
        """Raises Declined if no kernel serves these shapes. `whole` cuts the batch only where it must."""
        with self.lock:
            caches = self._caches(inputs, kept)
            traced, plan = self.programs.plan(inputs, caches)
            if caches.by_position and (traced.oversize or any(inputs[n].device is not self.device for n in caches[1])):
                return self.prepare({**inputs, **{n: np.asarray(inputs[n]) for n in caches.by_position}}, whole, kept)
            batch = rows = inputs[min(traced.batched)].shape[0] if traced.batched else 1
            if not traced.oversize:
                count = (
                    1
                    if whole or batch == 1 or any(caches)
                    else _overlapped_pieces(plan, [inputs[n] for n in traced.batched])
                )
                cut = self._cut(inputs, traced.batched, -(-batch // count)) if count > 1 else None
                return cut or Run(traced, [Piece(plan, inputs)])
            while rows > 1:
                rows = -(-rows // 2)
                if cut := self._cut(inputs, traced.batched, rows):
                    return cut
            reason = "a tensor is larger than the adapter can bind, and cutting the batch does not help"
            raise Declined(reason, Cause.TOO_LARGE)

    def run(self, run: Run, kept: Kept = NONE_KEPT) -> dict[str, Any]:
        with self.lock:
            results = self.runner.run(run.pieces, kept)
        return results | run.traced.host_results(run.pieces[0].plan) if run.traced.host_outputs else results

    def trim(self) -> None:
        with self.lock:
            self.runner.trim()
