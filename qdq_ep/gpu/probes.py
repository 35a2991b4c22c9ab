"""Runs of the shaders under kernels/probe/, which belong to no model."""

from collections.abc import Collection

import numpy as np

from .. import dtypes
from ..compiler import library
from ..compiler.dims import Symbols
from ..compiler.program import Dispatch, Limits, Output, Program
from ..compiler.shader import Shader
from ..compiler.tensor import Buffer
from .device import Device
from .runner import Piece, Runner

THREADS = 256


def dispatch(
    template: str, source: Buffer, destination: Buffer, workgroups: int, packages: Collection[str] = (), **context: int
) -> Dispatch:
    shader = Shader(Buffer(0), Limits())
    for package in packages:
        shader.include(package)
    shader.launch(
        library.Variant("probe", template, "", (f"probe/{template}.wgsl.jinja",), {}),
        workgroups,
        {},
        source=shader.bind(source, "vec4u"),
        destination=shader.bind(destination, "vec4u", writable=True),
        count=shader.uniform(destination.nbytes // 16),
        threads=THREADS,
        **context,  # type: ignore[arg-type]
    )
    assert shader.dispatch
    return shader.dispatch


def piece(device: Device, dispatches: list[Dispatch], upload: np.ndarray | None = None) -> Piece:
    """With `upload`, that is the input, and the last result is read back as numbers of its type."""
    result = dispatches[-1].bindings[-1].buffer
    outputs = {}
    if upload is not None:
        outputs["y"] = Output(result, dtypes.of(upload.dtype), (result.nbytes // upload.itemsize,))
    plan = Program(Symbols(), dispatches, outputs, Buffer(0), device.limits).plan([])
    assert plan
    return Piece(plan, {"x": upload})


def ask(device: Device, template: str, quads: np.ndarray, count: int, packages: Collection[str] = ()) -> np.ndarray:
    """`count` quads of float32, one from each thread, for these quads of 32-bit values."""
    source, destination = Buffer(quads.nbytes, input="x"), Buffer(16 * count)
    probe = dispatch(template, source, destination, -(-count // THREADS), packages)
    return Runner(device).run([piece(device, [probe], quads.view(np.float32))])["y"].reshape(count, 4)
