"""The memory that one runner's programs work in."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import wgpu

from ..compiler.buffers import Buffer, Constant, State
from ..compiler.program import Plan, Program
from .constants import Constants
from .device import Device
from .loans import Loans
from .outlets import Outlet, outlet
from .resident import Recycler, Storage

type Placed = Mapping[Buffer, Storage]  # buffers that lie in the caller's arrays for a run

_GROWTH = 1.25  # a buffer that must grow takes some room for the next, slightly larger, shape


class Memory:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.constants = Constants(device)
        self.trim()

    def trim(self) -> None:
        """Free everything but the weights."""
        device = self._device
        self._slots: dict[int, wgpu.GPUBuffer] = {}
        self._outlets: dict[tuple[int, int], Outlet] = {}
        self.loans = Loans()
        self._stagings: dict[int, tuple[wgpu.GPUBuffer, np.ndarray]] = {}
        self._tables: tuple[np.ndarray, dict[Buffer, np.ndarray]] | None = None
        self._states: dict[Buffer, wgpu.GPUBuffer] = {}
        self.recyclers: dict[str, Recycler] = defaultdict(lambda: Recycler(device))

    @property
    def activation_bytes(self) -> int:
        return sum(buffer.size for buffer in self._slots.values())

    def _grown(self, old: wgpu.GPUBuffer | Outlet | None, size: int) -> int:
        return max(size, min(int(old.size * _GROWTH), self._device.target.binding_bytes)) if old else size

    def reserve(self, plan: Plan, placed: Placed) -> bool:
        """Whether some slot has moved, so that whatever names one is stale."""
        has_moved = False
        for slot, size in plan.slot_bytes(placed).items():
            old = self._slots.get(slot)
            if old is None or old.size < size:
                self._slots[slot] = self._device.buffer(self._grown(old, size))
                has_moved |= old is not None
        return has_moved

    def tables(self, plan: Plan) -> dict[Buffer, np.ndarray]:
        """They may be as large as a tensor, so only the latest are kept."""
        if self._tables is None or self._tables[0] is not plan.uniforms:
            self._tables = plan.uniforms, plan.tables()
        return self._tables[1]

    def outlet(self, piece: int, turn: int, size: int) -> Outlet:
        old = self._outlets.get((piece, turn))
        if old is None or old.size < size:
            self._outlets[piece, turn] = outlet(self._device, self._grown(old, size))
        return self._outlets[piece, turn]

    def staging(self, piece: int, size: int) -> tuple[wgpu.GPUBuffer, np.ndarray]:
        old = self._stagings.get(piece)
        if old is None or old[0].size < size:
            self._stagings[piece] = self._device.host_buffer(
                self._grown(old and old[0], size), wgpu.BufferUsage.COPY_SRC
            )
        return self._stagings[piece]

    def find(self, program: Program, buffer: Buffer, placed: Placed) -> wgpu.GPUBuffer:
        if buffer in placed:
            return placed[buffer].buffer
        if isinstance(buffer, Constant):
            return self.constants[buffer]
        if isinstance(buffer, State):
            if buffer not in self._states:
                self._states[buffer] = self._device.buffer(int(buffer.nbytes))
            return self._states[buffer]
        return self._slots[program.slots[buffer]]
