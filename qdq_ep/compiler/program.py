"""What a lowering produces, as plain data: a program for a family of shapes, and its plan for one of them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .dims import Dim, Shape, Size, Symbols, hint
from .tensor import Buffer

BINDING_ALIGNMENT = 256  # the strictest offset alignment that WebGPU allows an adapter


class Limits(NamedTuple):
    """What a lowering must know of the adapter. The defaults are WebGPU's."""

    binding_bytes: int = 128 << 20
    buffer_bytes: int = 256 << 20
    storage_bindings: int = 8
    workgroup_bytes: int = 16 << 10
    ieee_half: bool = False  # whether its float16 built-ins have been found exact


class Binding(NamedTuple):
    buffer: Buffer
    writable: bool
    window: tuple[int, int] | None = None  # (offset, size) in a buffer that is too large to bind whole


@dataclass(eq=False)
class Dispatch:
    kernel: str
    source: str
    bindings: tuple[Binding, ...]
    uniforms: tuple[Size, ...]
    workgroups: Size
    origins: tuple[Hashable, ...]
    operations: Size  # multiplications and additions, for kernels that they bound
    integer: bool  # whether those are 8-bit
    elements: Size  # in its result


class Output(NamedTuple):
    buffer: Buffer
    dtype: DataType
    shape: Shape


def assign_slots(lives: Mapping[Buffer, range]) -> dict[Buffer, int]:
    """Largest first, each buffer takes the first slot that is free for its whole life."""
    busy: list[int] = []  # for each slot, a bit for each step
    slots = {}
    for buffer in sorted(lives, key=lambda buffer: -hint(buffer.nbytes)):
        steps = (1 << lives[buffer].stop) - (1 << lives[buffer].start)
        slot = next((slot for slot, taken in enumerate(busy) if not taken & steps), len(busy))
        if slot == len(busy):
            busy.append(0)
        busy[slot] |= steps
        slots[buffer] = slot
    return slots


class Program:
    """Dispatches with symbolic sizes, and their buffers assigned to reusable slots."""

    def __init__(
        self,
        symbols: Symbols,
        dispatches: list[Dispatch],
        outputs: dict[str, Output],
        status: Buffer,
        limits: Limits,
    ) -> None:
        self.dispatches, self.outputs = dispatches, outputs
        used = dict.fromkeys([b.buffer for d in dispatches for b in d.bindings] + [o.buffer for o in outputs.values()])
        self.status = status if status in used else None
        self.inputs = {buffer.input: buffer for buffer in used if buffer.input is not None}
        self.constants = [buffer for buffer in used if buffer.read]
        self.slots = assign_slots(self._lives([b for b in used if not b.read and b is not status]))

        readback = sum(output.buffer.nbytes + 16 for output in outputs.values())
        self.oversize = any(size > limits.buffer_bytes for size in (readback, *(buffer.nbytes for buffer in used)))

        self.uniform_offsets = [0]
        words: list[Size] = []
        for dispatch in dispatches:
            words += [*dispatch.uniforms, *[0] * (-len(dispatch.uniforms) % (BINDING_ALIGNMENT // 4))]
            self.uniform_offsets.append(4 * len(words))
        self._words = np.array([0 if isinstance(word, Dim) else word % 2**32 for word in words], np.uint32)
        varying = [(position, word) for position, word in enumerate(words) if isinstance(word, Dim)]
        self._varying_words = np.array([position for position, _ in varying], np.intp)

        sizes = [word for _, word in varying] + [buffer.nbytes for buffer in self.slots]
        sizes += [size for d in dispatches for size in (d.workgroups, d.operations, d.elements)]
        sizes += [size for output in outputs.values() for size in output.shape]
        self._sizes = [size for size in sizes if isinstance(size, Dim)]
        self._evaluate = symbols.compile(self._sizes)

    def _lives(self, buffers: list[Buffer]) -> dict[Buffer, range]:
        """The steps in which each buffer is in use. Step 0 is the upload, and the last step the readback."""
        uses: dict[Buffer, list[int]] = defaultdict(list)
        for buffer in self.inputs.values():
            uses[buffer].append(0)
        for step, dispatch in enumerate(self.dispatches, 1):
            for binding in dispatch.bindings:
                uses[binding.buffer].append(step)
        for output in self.outputs.values():
            uses[output.buffer].append(len(self.dispatches) + 1)
        return {buffer: range(uses[buffer][0], uses[buffer][-1] + 1) for buffer in buffers}

    def plan(self, free_sizes: Sequence[int]) -> "Plan | None":
        """None if the program was traced under assumptions that these sizes break."""
        values = self._evaluate(*free_sizes)
        if values is None:
            return None
        uniforms = self._words.copy()
        uniforms[self._varying_words] = np.array(values[: len(self._varying_words)], np.int64)
        return Plan(self, dict(zip(map(id, self._sizes), values)), uniforms)


class Plan:
    """A program with every size known."""

    def __init__(self, program: Program, values: dict[int, int], uniforms: np.ndarray) -> None:
        self.program, self.uniforms, self._values = program, uniforms, values
        self.workgroups = [self.size(dispatch.workgroups) for dispatch in program.dispatches]
        self.output_shapes = {name: tuple(map(self.size, out.shape)) for name, out in program.outputs.items()}
        self.slot_bytes = [0] * len(set(program.slots.values()))
        for buffer, slot in program.slots.items():
            self.slot_bytes[slot] = max(self.slot_bytes[slot], self.size(buffer.nbytes))

    def size(self, size: Size) -> int:
        return self._values[id(size)] if isinstance(size, Dim) else size

    @property
    def operations(self) -> int:
        return sum(self.size(dispatch.operations) for dispatch in self.program.dispatches)

    @property
    def crossing_bytes(self) -> int:
        """Uploaded and read back."""
        buffers = [*self.program.inputs.values(), *(output.buffer for output in self.program.outputs.values())]
        return sum(self.size(buffer.nbytes) for buffer in buffers)

    def traffic(self, dispatch: Dispatch) -> int:
        """The bytes that a dispatch must move, counting each of its buffers once."""
        sizes = {b.buffer: b.window[1] if b.window else self.size(b.buffer.nbytes) for b in dispatch.bindings}
        return sum(sizes.values())
