"""MatMulNBits for one or a few tokens, where reading the weights is all that should take time."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnx_ir import DataType

from ..compiler.builder import Builder
from ..compiler.dims import Size, product, same_shape
from ..compiler.layout import QUAD
from ..compiler.schedule.rows import RowsConfig, default_sharing, define_reductions
from ..compiler.shader import Shader
from ..compiler.spec import Anchor, Context, Numbers, Spec
from ..compiler.target import Target
from ..compiler.tensor import Joined, RowReduction, Tensor, walk
from ..dtypes import FLOAT
from .block_weights import BlockWeights, define_weights
from .movement import window
from .quantize import narrow

_THREADS = 256
_MOST_TEAMS, _MOST_STRANDS = 32, 8
_MOST_RUNS = 16  # that a thread holds in registers
_USUAL_RUNS = 8
_BUSY_WORKGROUPS = 384
_LONGEST_STAGED = 2048  # a longer row would leave room for too few workgroups
_LONGEST_NORM = 24  # steps of its expression


class Teams(NamedTuple):
    """As in matmul_n_bits/few_rows.wgsl.jinja."""

    teams: int
    own: int
    staged: bool
    norm: RowsConfig | None


def _reductions(x: Tensor) -> list[RowReduction]:
    return [part for part in walk(x) if isinstance(part, RowReduction)]


@dataclass(frozen=True)
class _FewRows(Spec[Teams]):
    left: Tensor
    matrices: tuple[BlockWeights, ...]
    has_norm: bool
    side_by_side: tuple[Hashable, ...] = ()  # the origins of the matrices, if each has columns of its own in the result

    package, template = "matmul_n_bits", "matmul_n_bits/few_rows.wgsl.jinja"

    @property
    def _run(self) -> int:
        """The codes of one load."""
        _, bits, block = self.matrices[0].blocking
        return min(block, 32, 128 // bits)

    @property
    def _sides(self) -> int:
        """The matrices that one thread works on."""
        return 1 if self.side_by_side else len(self.matrices)

    @property
    def _widths(self) -> tuple[int, ...]:
        return tuple(weights.columns for weights in self.matrices[:: self._sides])

    @property
    def _runs(self) -> int:
        return -(-self.matrices[0].depth // self._run)

    @property
    def _lanes(self) -> int:
        rounds = -(-self._runs // _THREADS)
        return -(-self._runs // rounds)

    @property
    def _strands(self) -> int:
        return min(self._lanes, _MOST_STRANDS)

    @property
    def sizes(self) -> dict[str, Size]:
        return {"rows": product(self.left.shape[:-1]), "length": self.matrices[0].depth}

    @property
    def operations(self) -> Size:
        return 2 * product(self.sizes.values()) * sum(weights.columns for weights in self.matrices)

    def beside(self, other: Spec) -> Spec | None:
        if not isinstance(other, _FewRows) or other.left.current is not self.left.current:
            return None
        matrices = self.matrices + other.matrices
        is_alike = len({(weights.blocking, weights.columns, weights.zeros) for weights in matrices}) == 1
        return replace(self, matrices=matrices) if is_alike else None

    def define(self, shader: Shader) -> Context:
        given, context = define_reductions(shader, _reductions(self.left))
        shader.by_row("left", self.left, given)
        sharing = {"threads": _THREADS, "runs": self._runs, "lanes": self._lanes, "strands": self._strands}
        for origin in self.side_by_side:
            shader.credit(origin)
        return context | sharing | {"widths": self._widths} | define_weights(shader, self.matrices, self._run)

    def key(self, sizes: Numbers) -> tuple:
        return self.matrices[0].blocking, self._widths, self._sides, self.has_norm

    def _fitting(self, staged: bool, target: Target) -> Iterator[Teams]:
        """From the fewest columns in a workgroup to the most. They fill whole quads."""
        norm = default_sharing(self.matrices[0].depth, target) if self.has_norm else None
        most_teams = min(_THREADS // self._lanes, _MOST_TEAMS)
        row_bytes = self.has_norm * 16 * _THREADS + staged * 4 * self._runs * (self._run + QUAD)
        for own in (1, 2, 4, 8, 16):
            teams, runs = most_teams - most_teams % max(QUAD // own, 1), own * self._sides
            nbytes = row_bytes + 4 * teams * runs * (self._lanes + 2 * self._strands)
            if teams and runs <= _MOST_RUNS and nbytes <= target.workgroup_bytes:
                yield Teams(teams, own, staged, norm)

    def candidates(self, key: tuple, target: Target) -> list[Teams]:
        return [config for staged in (False, True) for config in self._fitting(staged, target)]

    def default(self, key: tuple, target: Target) -> Teams:
        """More columns share the work on the row, but there must be workgroups for every unit."""
        is_short = self.matrices[0].depth <= _LONGEST_STAGED
        fewest, *others = [*self._fitting(is_short, target)] or self._fitting(False, target)
        usual = (config for config in reversed(others) if config.own * self._sides <= _USUAL_RUNS)
        return next((config for config in usual if self._tiles(config) >= _BUSY_WORKGROUPS), fewest)

    def _tiles(self, config: Teams) -> int:
        return sum(-(-width // (config.teams * config.own)) for width in self._widths)

    def workgroups(self, sizes: Numbers, config: Teams) -> int:
        return sizes["rows"] * self._tiles(config)

    def context(self, config: Teams) -> Context:
        norm = config.norm._replace(threads=_THREADS)._asdict() if config.norm else {"subgroup": None}
        return config._asdict() | norm


def _is_norm(b: Builder, x: Tensor) -> bool:
    """Whether it is a short expression over reductions of its own rows."""
    parts, reductions = walk(x), _reductions(x)
    if not reductions or any(isinstance(part, Anchor | Joined) for part in parts):
        return False
    is_by_row = all(r.axis == x.rank - 1 and same_shape(r.source.shape, x.shape) for r in reductions)
    return is_by_row and len(reductions) <= 2 and len(parts) <= _LONGEST_NORM and b.bindings(x) <= 3


def few_rows_product(b: Builder, left: Tensor, weights: BlockWeights) -> Tensor:
    has_norm = isinstance(left.shape[-1], int) and _is_norm(b, left)
    left = left if has_norm else b.make_inlinable(left)
    shape, spec = (*left.shape[:-1], weights.columns), _FewRows(left, (weights,), has_norm)
    return b.anchor(FLOAT, shape, left.rank - 1, spec, weights.bindings, inlined=(left,))


def side_by_side(b: Builder, products: Sequence[Tensor], dtype: DataType) -> list[Tensor] | None:
    """Products of the same rows, rounded to `dtype`, from one kernel. None if they are too unlike."""
    specs = [x.specs[0][0] for x in products if isinstance(x, Anchor)]
    matrices = tuple(spec.matrices[0] for spec in specs if isinstance(spec, _FewRows))
    if len(matrices) < len(products) or len({(weights.blocking, weights.zeros) for weights in matrices}) > 1:
        return None
    first, widths = specs[0], [weights.columns for weights in matrices]
    assert isinstance(first, _FewRows)
    bindings = b.bindings(first.left) + sum(weights.bindings for weights in matrices)
    if bindings >= b.target.storage_bindings or any(width % QUAD for width in widths):
        return None
    spec, axis = replace(first, matrices=matrices, side_by_side=tuple(x.origin for x in products)), first.left.rank - 1
    joined = b.store(narrow(b, b.anchor(FLOAT, (*first.left.shape[:-1], sum(widths)), axis, spec, bindings), dtype))
    return [window(b, joined, axis, sum(widths[:index]), width) for index, width in enumerate(widths)]
