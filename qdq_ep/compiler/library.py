"""The kernel packages on disk: their manifests, and rendering their templates."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Hashable, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import ml_dtypes
import numpy as np
from onnx_ir import DataType

from .. import dtypes

ROOT = Path(str(resources.files("qdq_ep.kernels")))


class Variant(NamedTuple):
    package: str
    name: str
    description: str
    templates: tuple[str, ...]  # the entry point first
    when: dict[str, Any]  # what the templates' context holds

    @property
    def full_name(self) -> str:
        return f"{self.package}.{self.name}"


class FloatFormat(NamedTuple):
    """The fields of WGSL's `FloatFormat`, in order."""

    bits: int
    mantissa: int
    bias: int
    largest: int
    infinity: int
    nan: int


def packages() -> list[str]:
    return sorted(manifest.parent.name for manifest in ROOT.glob("*/manifest.json"))


@functools.cache
def variants(package: str) -> list[Variant]:
    manifest = json.loads((ROOT / package / "manifest.json").read_text())
    return [
        Variant(package, entry["name"], entry["description"], tuple(entry["templates"]), entry["when"])
        for entry in manifest["variants"]
    ]


@functools.cache
def version() -> str:
    """It changes with any template."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(ROOT.glob("*/*.jinja")))).hexdigest()


def variant_of(package: str, template: str, context: Mapping[str, Hashable]) -> Variant:
    """A name follows from what is rendered, so one shader never has two."""
    (found,) = (
        variant
        for variant in variants(package)
        if variant.templates[0] == template and all(context[key] == wanted for key, wanted in variant.when.items())
    )
    return found


def _float_format(dtype: DataType) -> FloatFormat:
    info = ml_dtypes.finfo(dtype.numpy())
    codes = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype.numpy())
    largest, infinity, nan = codes.view(f"u{codes.itemsize}").tolist()
    return FloatFormat(
        info.bits, info.nmant, 1 - info.minexp, largest, infinity if np.isinf(codes[1]) else largest, nan
    )


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """In a temporary folder of the user's own. They save a third of a second, so no fault of theirs is an error."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(Exception):
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        with contextlib.suppress(OSError):
            super().dump_bytecode(bucket)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT),
        undefined=jinja2.StrictUndefined,
        line_statement_prefix="$$",
        keep_trailing_newline=True,
        auto_reload=False,
    )
    with contextlib.suppress(OSError, RuntimeError):  # there is no safe folder
        environment.bytecode_cache = _CompiledTemplates(pattern=f"qdq_ep_{jinja2.__version__}_%s.cache")
    narrow_floats = sorted(dtypes.MINIFLOATS | dtypes.FLOATS - {dtypes.FLOAT})
    environment.globals.update(
        float_formats={dtype.name: _float_format(dtype) for dtype in narrow_floats},
        storage_bits=dtypes.storage_bits,
        is_float=dtypes.is_float,
    )
    return environment


def preload() -> None:
    """Compile the templates ahead of their first use."""
    for name in _environment().list_templates(["jinja"]):
        _environment().get_template(name)


@functools.lru_cache(maxsize=1024)
def render(template: str, **context: Hashable) -> str:
    return _environment().get_template(template).render(context)
