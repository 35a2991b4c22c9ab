"""The kernel of an expression with reductions along one axis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..address import Space
from ..dims import Size, multiple_of, power_of_two, same
from ..layout import QUAD
from ..shader import Shader
from ..spec import Context, Numbers, Spec
from ..target import Subgroup, Target
from ..tensor import RowReduction, Tensor, View

_FEWEST_THREADS, _MOST_THREADS = 128, 256


class RowsConfig(NamedTuple):
    threads: int
    row_threads: int  # that share a row
    passes: int  # quads of the row for each of them
    subgroup: Subgroup | None


def _sharing(quads: int, quads_per_thread: int, subgroup: Subgroup | None) -> RowsConfig:
    row_threads = min(_MOST_THREADS, power_of_two(-(-quads // quads_per_thread)))
    return RowsConfig(max(_FEWEST_THREADS, row_threads), row_threads, -(-quads // row_threads), subgroup)


@dataclass(frozen=True)
class Rows(Spec[RowsConfig]):
    root: Tensor
    destination: View
    reductions: Sequence[RowReduction]

    package, template = "reduce", "reduce/rows.wgsl.jinja"
    sums_floats = can_widen_range = True

    @property
    def _space(self) -> Space:
        return Space.along(self.reductions[0].source.shape, self.reductions[0].axis)

    @property
    def sizes(self) -> dict[str, Size]:
        return {"rows": self._space.rows, "length": self._space.shape[self.reductions[0].axis]}

    def define(self, shader: Shader) -> Context:
        space, axis = self._space, self.reductions[0].axis
        given: dict[Tensor, str] = {}
        for index, reduction in enumerate(self.reductions):
            shader.function(f"term{index}", reduction.source, space, given)
            given[reduction] = f"reduced{index}"
        shader.result(self.root, self.destination, Space.along(self.root.shape, axis), given)
        return {
            "kinds": tuple(reduction.kind for reduction in self.reductions),
            "ragged": not multiple_of(space.shape[axis], QUAD),
            "whole_rows": same(self.root.shape[axis], space.shape[axis]),
        }

    def key(self, sizes: Numbers) -> int:
        return -(-sizes.bucket("length") // QUAD)

    def default(self, key: int, target: Target) -> RowsConfig:
        return _sharing(key, 4, target.subgroup)

    def candidates(self, key: int, target: Target) -> Iterator[RowsConfig]:
        return (_sharing(key, own, subgroup) for own in (1, 2, 4, 8) for subgroup in (target.subgroup, None))

    def workgroups(self, sizes: Numbers, config: RowsConfig) -> int:
        return -(-sizes["rows"] // (config.threads // config.row_threads))
