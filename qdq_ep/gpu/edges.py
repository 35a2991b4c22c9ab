"""Where the inputs and outputs of one piece of a run lie, and how its inputs get to the GPU."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .. import dtypes
from ..compiler.buffers import Buffer, Temporary
from ..compiler.program import Plan
from . import host_threads
from .commands import Copy
from .device import Device
from .host_threads import PendingCodes
from .memory import Memory
from .resident import GpuArray, Storage


class Rebound(NamedTuple):
    """An output that is bound to the very value of an input."""

    input: str
    is_exclusive: bool  # whether nothing else would see that value's array change


# The outputs that stay on the GPU, each with the array to write it into, if the caller has one.
type Kept = Mapping[str, GpuArray | Rebound | None]


class Edges:
    def __init__(self, device: Device, memory: Memory, plan: Plan, inputs: Mapping[str, Any], kept: Kept) -> None:
        self._device, self._memory, self._plan, self._inputs = device, memory, plan, inputs
        self._uploaded: dict[Buffer, str] = {}  # the inputs that come from the host, with their names
        self.placed: dict[Buffer, Storage] = {}
        self.kept: dict[str, GpuArray] = {}
        self.updated: list[int] = []  # the serials of the caches that it updates in place
        for name, output in plan.program.outputs.items() if kept else ():
            if output.by_position or output.past:
                self._continue(name, kept[name])
        for name, source in plan.program.inputs.items():
            if source in self.placed:
                continue
            value = inputs[name]
            if isinstance(value, GpuArray) and value.device is device:
                self.placed[source] = value.storage
            else:
                self._uploaded[source] = name
        for name in plan.program.outputs if kept else ():
            if name in kept and name not in self.kept:
                self._keep(name, target if isinstance(target := kept[name], GpuArray) else None)
        self.refill(inputs)

    def refill(self, inputs: Mapping[str, Any]) -> Self:
        """For another run on the same arrays of the GPU, all updated where they lie. The host's may be new."""
        self._inputs = inputs  # so that the earlier ones are not kept alive
        self.uploads: dict[Buffer, np.ndarray | PendingCodes] = {  # each has a byte for each element
            source: x if type(x := inputs[name]) is PendingCodes else dtypes.to_storage(np.asarray(x))
            for source, name in self._uploaded.items()
        }
        if self._plan.program.tables:
            self.uploads.update(self._memory.tables(self._plan))
        self.upload_bytes = sum([data.size for data in self.uploads.values()])
        return self

    @functools.cached_property
    def _readers(self) -> Counter[Storage]:
        return Counter([x.storage for x in self._inputs.values() if type(x) is GpuArray])

    def _continue(self, name: str, target: GpuArray | Rebound | None) -> None:
        """A cache, in the memory of its past if no one else can tell, and else in a copy of that."""
        buffer, dtype, _, past, by_position = self._plan.program.outputs[name]
        array: Any = self._inputs[past] if past else None
        if by_position:
            may_lend = bool(array) and self._readers[array.storage] == 1
            array = GpuArray.grown(self._device, dtype, self._plan.output_shapes[name], array, may_lend)
        elif not (isinstance(target, Rebound) and target.is_exclusive and array.device is self._device):
            array = GpuArray.from_numpy(self._device, np.asarray(array))
        if not by_position:
            self.updated.append(array.storage.serial)
        array.on_host, self.kept[name], self.placed[buffer] = None, array, array.storage

    def _keep(self, name: str, array: GpuArray | None) -> None:
        buffer, dtype, *_ = self._plan.program.outputs[name]
        shape, nbytes = self._plan.output_shapes[name], self._plan.size(buffer.nbytes)
        is_alike = array and (array.device, array.element_type, array.shape) == (self._device, dtype, shape)
        if not array or not is_alike or array.storage.buffer.size < nbytes:
            array = self._memory.recyclers[name].array(dtype, shape, nbytes)
        array.on_host, self.kept[name] = None, array
        if isinstance(buffer, Temporary):  # else no kernel writes it, and it is copied
            self.placed.setdefault(buffer, array.storage)

    def staging(self, piece: int, sizes: list[int]) -> tuple[list[np.ndarray], list[Copy]]:
        """Host memory of these sizes for the uploads, and the commands that fetch them from there."""
        if not sizes:
            return [], []
        offsets = list(itertools.accumulate(sizes, initial=0))
        buffer, memory = self._memory.staging(piece, offsets[-1])
        slots = (self._memory.find(self._plan.program, upload, self.placed) for upload in self.uploads)
        copies = [Copy(buffer, offset, slot, 0, size) for offset, slot, size in zip(offsets, slots, sizes)]
        return [memory[start:stop] for start, stop in itertools.pairwise(offsets)], copies

    def upload(self, staged: Sequence[np.ndarray] = ()) -> None:
        """Into that memory, or else through the queue."""
        if not staged:
            for buffer, data in self.uploads.items():
                slot = self._memory.find(self._plan.program, buffer, self.placed)
                self._device.write(slot, data if isinstance(data, np.ndarray) else np.ravel(data).view(np.uint8))
        for memory, data in zip(staged, self.uploads.values()):
            if isinstance(data, PendingCodes):
                data.write_into(memory[: data.size])
            else:
                host_threads.copy(memory[: data.size], data)
