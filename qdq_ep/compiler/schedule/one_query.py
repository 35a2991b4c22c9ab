"""Attention of one query for each head, as in a decoder's step. Many keys are divided among workgroups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import NamedTuple

from ..buffers import Temporary
from ..dims import Size, ceil_div, power_of_two
from ..layout import QUAD
from ..shader import Shader
from ..spec import Condition, Context, Numbers, Spec, fork
from ..target import Subgroup, Target
from .attention import Attention
from .caches import NewEntries

_THREADS = 128, 256
_FEWEST_LANES = 8
# In elements of one head's keys. Up to the first, a second kernel costs more than the other units would save.
_MOST_WHOLE, _PART = 1 << 16, 1 << 14


class Phase(StrEnum):
    WHOLE = auto()
    PART = auto()
    MERGE = auto()


class Slots(NamedTuple):
    """As in attention/one_query.wgsl.jinja."""

    threads: int
    lanes: int
    subgroup: Subgroup | None


@dataclass(frozen=True)
class OneQuery(Spec[Slots]):
    attention: Attention
    entries: NewEntries | None  # that it first appends to its keys and values
    phase: Phase = Phase.WHOLE
    partials: Temporary | None = None

    package, template = "attention", "attention/one_query.wgsl.jinja"
    sums_floats = is_awaited = True
    unscheduled = ("keys",)

    @property
    def _width(self) -> int:
        return power_of_two(max(*self.attention.widths, 2 * QUAD * _FEWEST_LANES))

    @property
    def sizes(self) -> dict[str, Size]:
        sizes = self.attention.sizes
        return sizes | {"rows": 1, "parts": ceil_div(sizes["keys"], _PART // self._width)}

    @property
    def operations(self) -> Size:
        return 0 if self.phase == Phase.MERGE else self.attention.operations

    def ways(self) -> list[tuple[OneQuery, Condition]]:
        """All keys at once; or else their parts, and then the merge."""
        sizes, (few, many) = self.sizes, fork(self.sizes["keys"], _MOST_WHOLE // self._width)
        partials = Temporary(sizes["heads"] * sizes["parts"] * 16 * (ceil_div(self.attention.widths[1], QUAD) + 1))
        part = replace(self, phase=Phase.PART, partials=partials)
        return [(self, few), (part, many), (replace(part, phase=Phase.MERGE, entries=None), many)]

    def define(self, shader: Shader) -> Context:
        context: Context = {"phase": self.phase.value, "appends": bool(self.entries)}
        context["part_keys"] = _PART // self._width
        if self.entries:
            sharing_heads = int(self.attention.queries.shape[1] // self.entries.keys.shape[1])
            context |= self.entries.define(shader) | {"sharing_heads": sharing_heads}
        if self.partials:
            context["partials"] = shader.bind(self.partials, "vec4f", writable=self.phase == Phase.PART)
        return context | (self.attention.form if self.phase == Phase.MERGE else self.attention.define(shader))

    def candidates(self, key: tuple, target: Target) -> Iterator[Slots]:
        """A thread has at most two quads of a key."""
        lanes = self._width // (2 * QUAD)
        exchanged = min(lanes, target.subgroup.lanes) if target.subgroup else 1
        rounds = (lanes > exchanged) + (lanes > 16 * exchanged)  # of a slot's reduction, in workgroup memory
        fitting = (threads for threads in _THREADS if threads * (16 * (rounds + 2) + 1) <= target.workgroup_bytes)
        return (Slots(threads, lanes, target.subgroup) for threads in fitting)

    def default(self, key: tuple, target: Target) -> Slots:
        """A head that is wide, or has only one workgroup, needs the most threads."""
        fitting = list(self.candidates(key, target))
        is_narrow = fitting[0].lanes == _FEWEST_LANES
        return fitting[0] if self.phase == Phase.MERGE or (self.phase == Phase.PART and is_narrow) else fitting[-1]

    def workgroups(self, sizes: Numbers, config: Slots) -> int:
        return sizes["heads"] * (sizes["parts"] if self.phase == Phase.PART else 1)
