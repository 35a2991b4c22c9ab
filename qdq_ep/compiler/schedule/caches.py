"""Writing new keys and values into their caches, where those lie."""

from dataclasses import dataclass
from typing import NamedTuple

from ..dims import Size, product
from ..layout import QUAD
from ..shader import Shader
from ..spec import Context, PerThread
from ..tensor import Tensor, View


class NewEntries(NamedTuple):
    """Each is [batch][head][token][width]."""

    keys: Tensor
    values: Tensor
    key_cache: View
    value_cache: View

    def define(self, shader: Shader) -> Context:
        """For attention/cache.wgsl.jinja. It must come before anything that reads the caches."""
        for name, new, cache in (("key", self.keys, self.key_cache), ("value", self.values, self.value_cache)):
            shader.store(name, cache)
            shader.by_row(f"new_{name}", new)
        return {"capacity": shader.size(self.key_cache.shape[2])}


@dataclass(frozen=True)
class Append(PerThread):
    entries: NewEntries
    reach: Tensor  # as in `Attention`, for each head of the keys

    package, template = "attention", "attention/append.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        shape = self.entries.keys.shape
        return {"rows": product(shape[:3]), "tokens": shape[2], "quads": shape[3] // QUAD}

    def define(self, shader: Shader) -> Context:
        shader.by_row("reach", self.reach)
        return self.entries.define(shader)
