"""What a trace produces: a program for a family of shapes, and its plan for one of them."""

import copy
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from .buffers import STATUS, Buffer, Constant, Input, Planned, State
from .dims import Dim, Shape, Size, Symbols, applied, hint
from .kernel import Dispatch, Kernel
from .shader import BINDING_ALIGNMENT
from .spec import Condition, Numbers
from .target import Target

_KEPT_PLACEMENTS = 16


class Output(NamedTuple):
    buffer: Buffer
    dtype: DataType
    shape: Shape
    past: str | None = None  # the input whose memory it takes over, with what that holds
    by_position: bool = False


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


def _picker(places: Sequence[int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda values: tuple([values[p] for p in places])


class _Scheduler:
    """Gives one kernel's dispatch and workgroups for a plan. Most kernels keep their sizes from plan to plan."""

    def __init__(self, kernel: Kernel, place: Callable[[Size], int]) -> None:
        self._kernel = kernel
        met = [place(applied(_holds, c.limit, c.is_above, to=c.amount)) for c in kernel.conditions]
        sizes = {name: place(size) for name, size in kernel.varying.items()}
        self.deciding = [*met, *(at for name, at in sizes.items() if name not in kernel.spec.unscheduled)]
        self._met, self._sizes, self._pick = map(_picker, (met, list(sizes.values()), self.deciding))
        self._latest: tuple[tuple[int, ...] | None, tuple[Dispatch, int] | None] = None, None

    def _launch(self, values: Sequence[int]) -> tuple[Dispatch, int] | None:
        if not all(self._met(values)):
            return None
        sizes = self._kernel.numbers(self._sizes(values))
        dispatch = self._kernel.chosen(sizes)
        return dispatch, self._kernel.spec.workgroups(sizes, dispatch.config)

    def __call__(self, values: Sequence[int]) -> tuple[Dispatch, int] | None:
        """None where the plan takes the other side of a fork."""
        if (picked := self._pick(values)) != self._latest[0]:
            self._latest = picked, self._launch(values)  # in one step, so that Ctrl-C cannot leave half of it
        return self._latest[1]


def _holds(limit: int, is_above: bool, amount: int) -> int:
    return int(Condition(amount, limit, is_above).holds(amount))


class Program:
    """Kernels with symbolic sizes, and their buffers assigned to reusable slots. It plans for one thread at a time."""

    def __init__(
        self, symbols: Symbols, kernels: list[Kernel], outputs: dict[str, Output], target: Target,
        reported: Iterable[Size] = (),
    ) -> None:  # fmt: skip
        """`reported` are further sizes that its plans must know."""
        self.kernels, self.outputs = kernels, outputs
        used = dict.fromkeys([b.buffer for k in kernels for b in k.bindings] + [o.buffer for o in outputs.values()])
        self.has_status = STATUS in used
        self.inputs = {buffer.name: buffer for buffer in used if isinstance(buffer, Input)}
        self.constants = [buffer for buffer in used if isinstance(buffer, Constant)]
        self.tables = [buffer for buffer in used if isinstance(buffer, Planned)]
        caches = {output.buffer for output in outputs.values() if output.past or output.by_position}  # the caller's
        in_slots = [buffer for buffer in used if not isinstance(buffer, Constant | State) and buffer not in caches]
        self.slots = assign_slots(self._lives(in_slots))

        readback = sum(output.buffer.nbytes + 16 for output in outputs.values())
        self.oversize = any(size > target.buffer_bytes for size in (readback, *(buffer.nbytes for buffer in used)))

        self._sizes: list[Size] = [0]
        self._places: dict[int, int] = {}  # by identity, since comparing sizes would leave guards
        self._spellings: dict[str, int] = {}
        self._kept: list[Size] = []  # so that no identity is used again
        self._lay_out_uniforms()
        self._schedulers = [_Scheduler(kernel, self._place) for kernel in kernels]
        self._pick = _picker(sorted({place for scheduler in self._schedulers for place in scheduler.deciding}))
        self._latest: tuple[tuple[int, ...] | None, tuple[Dispatch, ...], list[int]] = None, (), []
        self._shapes = {name: _picker([*map(self._place, output.shape)]) for name, output in outputs.items()}
        self._slot_sizes: dict[tuple[Buffer, ...], list[tuple[int, Size]]] = {}
        for sizes in (
            (buffer.nbytes for buffer in (*self.slots, *caches)),
            (size for table in self.tables for size in table.arguments),
            (size for kernel in kernels for size in (kernel.operations, kernel.elements)),
            reported,
        ):
            for size in sizes:
                self._place(size)
        self._evaluate = symbols.compile(self._sizes)

    def _place(self, size: Size) -> int:
        """Where a plan's values will hold it."""
        place = self._spellings.setdefault(repr(size), len(self._sizes))
        if place == len(self._sizes):
            self._sizes.append(size)
        self._places[id(size)] = place
        self._kept.append(size)
        return place

    def _lay_out_uniforms(self) -> None:
        self.uniform_ranges: dict[Kernel, range] = {}  # in bytes
        words: list[Size] = []
        for kernel in self.kernels:
            start = 4 * len(words)
            words += [*kernel.uniforms, *[0] * (-len(kernel.uniforms) % (BINDING_ALIGNMENT // 4))]
            self.uniform_ranges[kernel] = range(start, 4 * len(words))
        self._words = np.array([0 if isinstance(word, Dim) else word % 2**32 for word in words], np.uint32)
        varying = {position: self._place(word) for position, word in enumerate(words) if isinstance(word, Dim)}
        self._varying_words = np.array(list(varying), np.intp)
        self._word_places = np.array(list(varying.values()), np.intp)
        self._uniform_sizes = len(self._sizes)

    def _lives(self, buffers: list[Buffer]) -> dict[Buffer, range]:
        """The steps in which each buffer is in use. Step 0 is the upload, and the last step the readback."""
        uses: dict[Buffer, list[int]] = defaultdict(list)
        for buffer in (*self.inputs.values(), *self.tables):
            uses[buffer].append(0)
        for step, kernel in enumerate(self.kernels, 1):
            for binding in kernel.bindings:
                uses[binding.buffer].append(step)
        for output in self.outputs.values():
            uses[output.buffer].append(len(self.kernels) + 1)
        return {buffer: range(uses[buffer][0], uses[buffer][-1] + 1) for buffer in buffers}

    def plan(self, free_sizes: Sequence[int]) -> Plan | None:
        """None if the program was traced under assumptions that these sizes break."""
        values = self._evaluate(*free_sizes)
        if values is None:
            return None
        uniforms = self._words.copy()
        wrapped = np.array([value & 0xFFFFFFFF for value in values[: self._uniform_sizes]], np.uint32)
        uniforms[self._varying_words] = wrapped[self._word_places]
        if (picked := self._pick(values)) != self._latest[0]:
            launches = [launch for schedule in self._schedulers if (launch := schedule(values))]
            self._latest = picked, tuple([dispatch for dispatch, _ in launches]), [count for _, count in launches]
        shapes = {name: pick(values) for name, pick in self._shapes.items()}
        return Plan(self, self._places, values, uniforms, *self._latest[1:], shapes)

    def slot_sizes(self, elsewhere: tuple[Buffer, ...]) -> list[tuple[int, Size]]:
        """Each slot with each different size of its buffers, if these lie in the caller's memory."""
        if elsewhere not in self._slot_sizes:
            if len(self._slot_sizes) >= _KEPT_PLACEMENTS:
                self._slot_sizes.clear()
            own = [(slot, buffer.nbytes) for buffer, slot in self.slots.items() if buffer not in elsewhere]
            self._slot_sizes[elsewhere] = list({(slot, repr(size)): (slot, size) for slot, size in own}.values())
        return self._slot_sizes[elsewhere]


class Plan:
    """A program with every size known, and a configuration for each kernel that runs."""

    def __init__(
        self, program: Program, places: Mapping[int, int], values: Sequence[int], uniforms: np.ndarray,
        dispatches: tuple[Dispatch, ...], workgroups: list[int], output_shapes: dict[str, tuple[int, ...]],
    ) -> None:  # fmt: skip
        self.program, self.uniforms, self._places, self._values = program, uniforms, places, values
        self.dispatches, self.workgroups, self.output_shapes = dispatches, workgroups, output_shapes

    def size(self, size: Size) -> int:
        return self._values[self._places[id(size)]] if type(size) is Dim else size  # type: ignore[return-value]

    def slot_bytes(self, elsewhere: Collection[Buffer] = ()) -> dict[int, int]:
        """What each slot must hold, if these buffers lie in the caller's memory."""
        needed: dict[int, int] = {}
        for slot, size in self.program.slot_sizes(tuple(elsewhere)):
            if (nbytes := self.size(size)) >= needed.get(slot, 0):
                needed[slot] = nbytes
        return needed

    def tables(self) -> dict[Buffer, np.ndarray]:
        return {table: table.fill(*map(self.size, table.arguments)).view(np.uint8) for table in self.program.tables}

    def _numbers(self, kernel: Kernel) -> Numbers:
        return kernel.numbers([self.size(size) for size in kernel.varying.values()])

    def awaited(self) -> list[Dispatch]:
        """Those that later plans of a growing cache will run."""
        has_cache = any(output.past for output in self.program.outputs.values())
        return [k.chosen(self._numbers(k)) for k in self.program.kernels if has_cache and k.spec.is_awaited]

    def candidates(self, index: int) -> list[Dispatch]:
        """Every configuration of one of its kernels, the default first."""
        kernel = self.dispatches[index].kernel
        return kernel.candidates(self._numbers(kernel))

    def tuning_name(self, index: int) -> str:
        kernel = self.dispatches[index].kernel
        return kernel.tuning_name(self._numbers(kernel))

    def using(self, index: int, dispatch: Dispatch) -> Plan:
        """The plan with one of those in place."""
        other, kernel = copy.copy(self), dispatch.kernel
        other.dispatches = (*self.dispatches[:index], dispatch, *self.dispatches[index + 1 :])
        other.workgroups = list(self.workgroups)
        other.workgroups[index] = kernel.spec.workgroups(self._numbers(kernel), dispatch.config)
        return other

    @functools.cached_property
    def operations(self) -> int:
        return sum(self.size(dispatch.kernel.operations) for dispatch in self.dispatches)

    def traffic(self, dispatch: Dispatch) -> int:
        """The bytes that a dispatch must move, counting each of its buffers once."""
        sizes = {b.buffer: b.window[1] if b.window else self.size(b.buffer.nbytes) for b in dispatch.kernel.bindings}
        return sum(sizes.values())
