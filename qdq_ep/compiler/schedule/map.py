"""The kernel of an expression that is elementwise throughout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ... import dtypes
from ..address import Space
from ..dims import Size, multiple_of
from ..layout import QUAD
from ..shader import Shader
from ..spec import Context, Numbers, Spec
from ..target import Target
from ..tensor import Apply, Tensor, View, walk

# From here on the GPU is full, and a thread needs several loads in flight to reach the memory's bandwidth.
_LARGE = 1 << 21


class MapConfig(NamedTuple):
    access: str  # how the parameters are loaded
    repeats: int  # words that a thread writes
    threads: int = 256


def _leading_call(root: Tensor) -> Apply | None:
    """The call whose package has variants for the way that its parameters are loaded."""
    calls = [part for part in walk(root) if isinstance(part, Apply) and part.package != "lib"]
    if len(calls) == 1 and calls[0].package in ("quantize_linear", "dequantize_linear"):
        return calls[0]
    return next((call for call in reversed(calls) if call.package == "batch_normalization"), None)


@dataclass(frozen=True)
class Map(Spec[MapConfig]):
    count: Size
    quads_per_word: int
    package: str = "elementwise"
    access: str = "uniform"  # the widest that the parameters' layout allows
    parameters: tuple[str, ...] = ()  # the loads that a configuration may make narrower
    blocked: bool = False

    template = "lib/map.wgsl.jinja"

    @classmethod
    def of(cls, shader: Shader, root: Tensor, destination: View, space: Space) -> Map:
        shader.result(root, destination, space)
        quads_per_word = max(1, 8 // dtypes.storage_bits(destination.dtype))
        if not (call := _leading_call(root)):
            return cls(shader.elements, quads_per_word)
        views = [part for argument in call.arguments[1:] for part in walk(argument) if isinstance(part, View)]
        first = next(part for part in reversed(walk(call.arguments[1])) if isinstance(part, View))
        access = shader.loads[first].access
        alike = (view for view in views if shader.loads[view].access == access and view.blocks == first.blocks)
        parameters = tuple(shader.loads[view].name for view in alike)
        return cls(shader.elements, quads_per_word, call.package, access, parameters, first.blocks is not None)

    @property
    def sizes(self) -> dict[str, Size]:
        return {"count": self.count}

    def define(self, shader: Shader) -> Context:
        columns = shader.columns
        return {
            "first": shader.uniform(columns.start) if columns else "0u",
            "end": shader.uniform(columns.stop if columns else self.count),
            "tail": not multiple_of(self.count, QUAD),
            "quads_per_word": self.quads_per_word,
            "parameters": self.parameters,
            "blocked": self.blocked and self.access != "uniform",
        }

    def key(self, sizes: Numbers) -> bool:
        return sizes["count"] >= _LARGE

    def default(self, key: bool, target: Target) -> MapConfig:
        return MapConfig(self.access, 4 // self.quads_per_word if key else 1)

    def candidates(self, key: bool, target: Target) -> Iterator[MapConfig]:
        default = self.default(key, target)
        for repeats in (1, 2, 4):
            yield default._replace(repeats=repeats)
        yield default._replace(threads=64)
        if self.access != "uniform":
            yield default._replace(access="lanes")

    def workgroups(self, sizes: Numbers, config: MapConfig) -> int:
        return -(-sizes["count"] // (QUAD * self.quads_per_word * config.repeats * config.threads))
