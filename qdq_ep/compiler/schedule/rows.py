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
FEW_ROWS = 8  # whose reductions the kernel that reads them may repeat in each workgroup


class RowsConfig(NamedTuple):
    threads: int
    row_threads: int  # that share a row
    passes: int  # quads of the row for each of them
    subgroup: Subgroup | None


def _sharing(quads: int, quads_per_thread: int, subgroup: Subgroup | None) -> RowsConfig:
    row_threads = min(_MOST_THREADS, power_of_two(-(-quads // quads_per_thread)))
    return RowsConfig(max(_FEWEST_THREADS, row_threads), row_threads, -(-quads // row_threads), subgroup)


def default_sharing(length: int, target: Target) -> RowsConfig:
    return _sharing(-(-length // QUAD), 4, target.subgroup)


def define_reductions(shader: Shader, reductions: Sequence[RowReduction]) -> tuple[dict[Tensor, str], Context]:
    """For reduce/row_reductions.wgsl.jinja: the names of their results, and what it needs besides a `RowsConfig`."""
    given: dict[Tensor, str] = {}
    for index, reduction in enumerate(reductions):
        shader.function(f"term{index}", reduction.source, Space.along(reduction.source.shape, reduction.axis), given)
        given[reduction] = f"reduced{index}"
    is_ragged = any(not multiple_of(reduction.source.shape[reduction.axis], QUAD) for reduction in reductions)
    return given, {"kinds": tuple(reduction.kind for reduction in reductions), "ragged": is_ragged}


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
        given, context = define_reductions(shader, self.reductions)
        shader.result(self.root, self.destination, Space.along(self.root.shape, axis), given)
        return context | {"whole_rows": same(self.root.shape[axis], space.shape[axis])}

    def key(self, sizes: Numbers) -> tuple[int, bool]:
        return sizes.bucket("length"), sizes["rows"] <= FEW_ROWS

    def default(self, key: tuple[int, bool], target: Target) -> RowsConfig:
        return default_sharing(key[0], target)

    def candidates(self, key: tuple[int, bool], target: Target) -> Iterator[RowsConfig]:
        """Few rows keep the order of their sums, which a kernel that repeats them must match."""
        length, is_few = key
        for own in () if is_few else (1, 2, 4, 8):
            yield from (_sharing(-(-length // QUAD), own, subgroup) for subgroup in (target.subgroup, None))
        yield self.default(key, target)._replace(threads=_MOST_THREADS)

    def workgroups(self, sizes: Numbers, config: RowsConfig) -> int:
        return -(-sizes["rows"] // (config.threads // config.row_threads))
