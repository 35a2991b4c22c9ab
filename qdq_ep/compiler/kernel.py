"""A spec bound to its operands and its epilogue, and the dispatches that its configurations make of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import library, tuning
from .buffers import Buffer
from .dims import Dim
from .shader import Binding, Shader
from .spec import Condition, Context, Numbers, Spec


class Kernel:
    def __init__(self, spec: Spec, shader: Shader, conditions: tuple[Condition, ...] = ()) -> None:
        self.spec, self.conditions, self._target = spec, conditions, shader.target
        sizes = spec.sizes
        self._context = spec.define(shader) | {name: shader.size(size) for name, size in sizes.items()}
        self._prelude = shader.prelude()
        self.bindings, self.uniforms, self.origins = shader.bindings, shader.uniforms, shader.origins
        self.elements, self.operations, self.fits = shader.elements, spec.operations, shader.fits
        self.destination = shader.destination  # None for one that writes only what its successor needs
        self.widens_range = False
        self.varying = {name: size for name, size in sizes.items() if isinstance(size, Dim)}
        self._fixed = {name: size for name, size in sizes.items() if not isinstance(size, Dim)}
        self._chosen: dict[Any, Dispatch] = {}
        self._dispatches: dict[tuple, Dispatch] = {}

    def widen_range(self, table: Buffer, first_part: int, parts: int) -> None:
        """Have it also widen that range to all that it stores. Only while tracing."""
        declared: Any = self._prelude["bindings"]
        self._prelude |= {
            "bindings": (*declared, ("ranges", "atomic<u32>", True)),
            "uniform_count": len(self.uniforms) + 1,
            "range_parts": (f"uniforms.u{len(self.uniforms)}", parts),
        }
        self.bindings, self.uniforms = (*self.bindings, Binding(table, True)), (*self.uniforms, first_part)
        self.widens_range = True

    def numbers(self, values: Sequence[int]) -> Numbers:
        """Given the values of the sizes that vary."""
        return Numbers(self._fixed | dict(zip(self.varying, values)), self.varying)

    def configured(self, config: tuple) -> Dispatch:
        if config not in self._dispatches:
            context = self._context | self.spec.context(config) | {"widens_range": self.widens_range}
            self._dispatches[config] = Dispatch(self, config, context)
        return self._dispatches[config]

    def _default(self, key: Any) -> Dispatch:
        return self.configured(self.spec.default(key, self._target))

    def _candidates(self, key: Any) -> list[Dispatch]:
        configs = [self._default(key).config, *self.spec.candidates(key, self._target)]
        return [self.configured(config) for config in dict.fromkeys(configs)]

    def candidates(self, sizes: Numbers) -> list[Dispatch]:
        """The default first."""
        return self._candidates(self.spec.key(sizes))

    def tuning_name(self, sizes: Numbers) -> str:
        """Float sums that differ only in what is fused to them share a winner: a fused kernel must equal its stages."""
        key = self.spec.key(sizes)
        default = self._default(key)
        code = self.spec.template if self.spec.sums_floats else default.source
        return tuning.digest(library.version(), code, key, default.config)

    def chosen(self, sizes: Numbers) -> Dispatch:
        """What tuning has found best on this adapter, or else the default."""
        key, winners = self.spec.key(sizes), self._target.winners
        if key not in self._chosen:
            entry = winners.get(self.tuning_name(sizes)) if winners and winners.names else None
            candidates = self._candidates(key) if entry else []
            tuned = (other for other in candidates if tuning.spelled(other.config) == entry)
            self._chosen[key] = next(tuned, None) or self._default(key)
        return self._chosen[key]

    def render(self, context: Context) -> str:
        """The prelude is most of the text and seldom depends on the configuration, so it is rendered apart."""
        loads = {key: context[key] for key in ("parameters", "access", "blocked") if key in context}
        prelude = library.render("lib/prelude.wgsl.jinja", **self._prelude, **loads)
        if subgroup := context.get("subgroup") or (self.widens_range and self._target.subgroup):
            shape = context.get("matrix_shape")
            prelude = (
                library.render(f"lib/{'matrices' if shape else 'subgroups'}.wgsl.jinja", subgroup=subgroup, shape=shape)
                + prelude
            )
        return prelude + library.render(self.spec.template, **context)


@dataclass(eq=False)
class Dispatch:
    kernel: Kernel
    config: tuple
    context: Context

    @property
    def on_matrix_units(self) -> bool:
        return bool(self.context.get("matrix_shape"))

    @functools.cached_property
    def variant(self) -> str:
        spec = self.kernel.spec
        return library.variant_of(spec.package, spec.template, self.context).full_name

    @functools.cached_property
    def source(self) -> str:
        return self.kernel.render(self.context)
