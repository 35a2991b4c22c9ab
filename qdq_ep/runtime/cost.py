"""Whether an island is faster on this adapter than on the CPU.

The GPU's side is measured. The CPU's side is a server core with AMX at its best, times the cores, so that a doubtful
island stays on the CPU.
"""

import functools
import os
import timeit
from collections.abc import Collection

import onnx_ir as ir

from ..compiler.program import Plan
from ..errors import Cause, Declined
from ..gpu.calibration import calibration
from ..gpu.resident import GpuArray
from ..gpu.runner import Piece
from ..ops.registry import Work, record_of
from .gpu_island import GpuIsland, Run

_CORE_INTEGER_OPERATIONS = 300e9  # a second
_CORE_FLOAT_OPERATIONS = 170e9
_CORE_ELEMENTS = 1.5e9  # results written a second
_CORE_BYTES = 20e9
_CORE_LOOP_SECONDS = 10e-9  # a step of Python's `sum(range(n))` on such a core
_SLOWEST_CORE = 3  # times slower; no more is counted on
_CPU_KERNEL_SECONDS = 4e-6
_CPU_FORK_SECONDS = 15e-6  # to share a kernel among the cores; a shorter kernel runs on one
_CONVERTS = Work.QUANTIZES | Work.DEQUANTIZES
_KERNEL_EFFICIENCY = 0.4  # the share of the adapter's ceiling that a typical kernel reaches
_FLOAT_COST = 2.5  # of a float operation on a GPU, in 8-bit operations
_ELEMENT_COST = 100  # of a result element, likewise


@functools.cache
def _slowness() -> float:
    """A slow host encodes slowly, which the GPU's measured costs show. It also runs onnxruntime slowly."""
    step = min(timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5)) / 10_000
    return min(max(step / _CORE_LOOP_SECONDS, 1), _SLOWEST_CORE)


def cpu_seconds(plan: Plan, cores: int) -> float:
    total = 0.0
    for dispatch in plan.dispatches:
        kernel = dispatch.kernel
        records = [record for node in kernel.origins if isinstance(node, ir.Node) and (record := record_of(node))]
        if not records:  # a change of layout, for our own kernels
            continue
        rate = _CORE_INTEGER_OPERATIONS if kernel.spec.is_integer else _CORE_FLOAT_OPERATIONS
        operations = plan.size(kernel.operations)
        is_quantized = kernel.spec.is_integer or any(record.work & _CONVERTS for record in records)
        # A float product writes its results as it goes.
        passes = max(record.cpu_passes for record in records) if is_quantized or not operations else 0
        serial = operations / rate + plan.size(kernel.elements) * passes / _CORE_ELEMENTS
        if operations:  # with few rows, reading the weights is what takes the time
            serial = max(serial, plan.traffic(dispatch) / _CORE_BYTES)
        total += _CPU_KERNEL_SECONDS + min(serial, serial / cores + _CPU_FORK_SECONDS)
    return total * _slowness()


def _gpu_work(plan: Plan) -> float:
    """In 8-bit operations."""
    return sum(
        plan.size(k.operations) * (1 if k.spec.is_integer else _FLOAT_COST) + plan.size(k.elements) * _ELEMENT_COST
        for k in (dispatch.kernel for dispatch in plan.dispatches)
    )


def _bus_bytes(piece: Piece, kept: Collection[str]) -> tuple[int, list[int]]:
    """What crosses if the GPU runs it; and the size of each input that crosses only if the CPU does."""
    program, size = piece.plan.program, piece.plan.size
    inputs = [(size(x.nbytes), isinstance(piece.inputs[name], GpuArray)) for name, x in program.inputs.items()]
    read_back = sum(size(output.buffer.nbytes) for name, output in program.outputs.items() if name not in kept)
    uploaded = sum(nbytes for nbytes, is_resident in inputs if not is_resident)
    return uploaded + read_back, [nbytes for nbytes, is_resident in inputs if is_resident]


def require_gain(island: GpuIsland, run: Run, kept: Collection[str]) -> None:
    """Raises Declined, with both estimates, unless the GPU should win. The outputs in `kept` stay on the GPU."""
    costs, plans = calibration(island.device), [piece.plan for piece in run.pieces]
    crossing, resident = zip(*(_bus_bytes(piece, kept) for piece in run.pieces))
    cpu = sum(cpu_seconds(plan, os.cpu_count() or 1) for plan in plans)
    cpu += sum(costs.round_trip + nbytes / costs.bus_bytes for sizes in resident for nbytes in sizes)
    # Each further term is measured only while the GPU is still ahead.
    gpu = costs.round_trip
    if gpu < cpu:
        gpu += sum(crossing) / costs.bus_bytes
    if gpu < cpu:
        encoding = sum(len(plan.workgroups) for plan in plans) * costs.dispatch
        gpu += max(encoding, sum(map(_gpu_work, plans)) / costs.quick_operations / _KERNEL_EFFICIENCY)
    if gpu >= cpu:
        estimates = f"at least {gpu * 1e3:.2g} ms on the GPU, and about {cpu * 1e3:.2g} ms on the CPU"
        raise Declined(f"auto: its island needs {estimates}", Cause.SLOWER)
