"""Runs of the shaders under kernels/probe/, which belong to no model."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import numpy as np

from .. import dtypes
from ..compiler.buffers import Buffer, Input, Temporary
from ..compiler.dims import Size, Symbols
from ..compiler.kernel import Kernel
from ..compiler.program import Output, Program
from ..compiler.shader import Shader
from ..compiler.spec import Context, Numbers, Spec, Threads
from ..compiler.target import MatrixShape, Target
from .device import Device
from .runner import Piece, Runner

THREADS = 256
MATRIX_SIDE = 2


@dataclass(frozen=True)
class _Probe(Spec[Threads]):
    name: str
    source: Buffer
    destination: Buffer
    count: int  # of workgroups
    packages: Collection[str]
    given: Context

    package = "probe"

    @property
    def template(self) -> str:
        return f"probe/{self.name}.wgsl.jinja"

    @property
    def sizes(self) -> dict[str, Size]:
        return {}

    def define(self, shader: Shader) -> Context:
        for package in self.packages:
            shader.include(package)
        return self.given | {
            "source": shader.bind(self.source, "vec4u"),
            "destination": shader.bind(self.destination, "vec4u", writable=True),
            "count": shader.uniform(self.destination.nbytes // 16),
        }

    def default(self, key: tuple, target: Target) -> Threads:
        return Threads(THREADS)

    def workgroups(self, sizes: Numbers, config: Threads) -> int:
        return self.count


def kernel(
    name: str, source: Buffer, destination: Buffer, workgroups: int, packages: Collection[str] = (), **context: Hashable
) -> Kernel:
    return Kernel(_Probe(name, source, destination, workgroups, packages, context), Shader(Target()))


def matrix_products(shape: MatrixShape, source: Buffer, workgroups: int, rounds: int) -> Kernel:
    """`source` holds MATRIX_SIDE left matrices by row, then as many right ones by column."""
    sums = Temporary(4 * MATRIX_SIDE**2 * shape.rows * shape.columns)
    context: Context = {"matrix_shape": shape, "subgroup": shape.subgroup, "side": MATRIX_SIDE, "rounds": rounds}
    return kernel("matrices", source, sums, workgroups, (), **context)


def piece(device: Device, kernels: list[Kernel], upload: np.ndarray | None = None) -> Piece:
    """With `upload`, that is the input, and the last result is read back as numbers of its type."""
    result = kernels[-1].bindings[-1].buffer
    outputs = {}
    if upload is not None:
        outputs["y"] = Output(result, dtypes.of(upload.dtype), (result.nbytes // upload.itemsize,))
    plan = Program(Symbols(), kernels, outputs, device.target).plan([])
    assert plan
    return Piece(plan, {"x": upload})


def ask(device: Device, template: str, quads: np.ndarray, count: int, packages: Collection[str] = ()) -> np.ndarray:
    """`count` quads of float32, one from each thread, for these quads of 32-bit values."""
    source, destination = Input(quads.nbytes, "x"), Temporary(16 * count)
    probe = kernel(template, source, destination, -(-count // THREADS), packages)
    return Runner(device).run([piece(device, [probe], quads.view(np.float32))])["y"].reshape(count, 4)
