"""A spec bound to its operands and its epilogue, and the dispatches that its configurations make of it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from . import library
from .dims import Dim
from .shader import Shader
from .spec import Condition, Context, Numbers, Spec


class Kernel:
    def __init__(self, spec: Spec, shader: Shader, conditions: tuple[Condition, ...] = ()) -> None:
        self.spec, self.conditions, self._target = spec, conditions, shader.target
        sizes = spec.sizes
        self._context = spec.define(shader) | {name: shader.size(size) for name, size in sizes.items()}
        self._prelude = shader.prelude()
        self.bindings, self.uniforms, self.origins = shader.bindings, shader.uniforms, shader.origins
        self.elements, self.operations, self.fits = shader.elements, spec.operations, shader.fits
        self.varying = {name: size for name, size in sizes.items() if isinstance(size, Dim)}
        self._fixed = {name: size for name, size in sizes.items() if not isinstance(size, Dim)}
        self._defaults: dict[Any, Dispatch] = {}
        self._dispatches: dict[tuple, Dispatch] = {}

    def numbers(self, values: Sequence[int]) -> Numbers:
        """Given the values of the sizes that vary."""
        return Numbers(self._fixed | dict(zip(self.varying, values)), self.varying)

    def configured(self, config: tuple) -> "Dispatch":
        if config not in self._dispatches:
            context = self._context | self.spec.context(config)
            self._dispatches[config] = Dispatch(self, config, context)
        return self._dispatches[config]

    def default(self, sizes: Numbers) -> "Dispatch":
        key = self.spec.key(sizes)
        if key not in self._defaults:
            self._defaults[key] = self.configured(self.spec.default(key, self._target))
        return self._defaults[key]

    def candidates(self, sizes: Numbers) -> list["Dispatch"]:
        """The default first."""
        others = map(self.configured, self.spec.candidates(self.spec.key(sizes), self._target))
        return list(dict.fromkeys([self.default(sizes), *others]))

    def render(self, context: Context) -> str:
        """The prelude is most of the text and seldom depends on the configuration, so it is rendered apart."""
        loads = {key: context[key] for key in ("parameters", "access", "blocked") if key in context}
        prelude = library.render("lib/prelude.wgsl.jinja", **self._prelude, **loads)
        return prelude + library.render(self.spec.template, **context)


@dataclass(eq=False)
class Dispatch:
    kernel: Kernel
    config: tuple
    context: Context

    @functools.cached_property
    def variant(self) -> str:
        spec = self.kernel.spec
        return library.variant_of(spec.package, spec.template, self.context).full_name

    @functools.cached_property
    def source(self) -> str:
        return self.kernel.render(self.context)
