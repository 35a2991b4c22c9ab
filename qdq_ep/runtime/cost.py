"""Whether an island is faster on this adapter than on the CPU.

The GPU's side is measured. The CPU's side is a server core with AMX at its best, times the cores, so that a doubtful
island stays on the CPU.
"""

import os

from ..errors import Declined
from ..gpu.calibration import calibration
from ..lower.program import Plan
from .gpu_island import GpuIsland, Run

_CORE_INTEGER_OPERATIONS = 300e9  # a second
_CORE_FLOAT_OPERATIONS = 100e9
_CORE_ELEMENTS = 1.5e9  # results written a second
_CPU_KERNEL_SECONDS = 5e-6
_KERNEL_EFFICIENCY = 0.4  # the share of the adapter's ceilings that a typical kernel reaches


def _work(plan: Plan) -> tuple[int, int, int]:
    """Integer operations, float operations and result elements."""
    dispatches = plan.program.dispatches
    integer = sum(plan.size(d.operations) for d in dispatches if d.integer)
    return (
        integer,
        sum(plan.size(d.operations) for d in dispatches) - integer,
        sum(plan.size(d.elements) for d in dispatches),
    )


def cpu_seconds(plan: Plan, cores: int) -> float:
    integer, floating, elements = _work(plan)
    serial = integer / _CORE_INTEGER_OPERATIONS + floating / _CORE_FLOAT_OPERATIONS + elements / _CORE_ELEMENTS
    return serial / cores + len(plan.workgroups) * _CPU_KERNEL_SECONDS


def require_gain(island: GpuIsland, run: Run) -> None:
    """Raises Declined, with both estimates, unless the GPU should win."""
    costs = calibration(island.device)
    cpu, gpu = 0.0, costs.round_trip
    for plan, _ in run.pieces:
        program = plan.program
        integer, floating, _ = _work(plan)
        crossing = [*program.inputs.values(), *(output.buffer for output in program.outputs.values())]
        cpu += cpu_seconds(plan, os.cpu_count() or 1)
        gpu += sum(plan.size(buffer.nbytes) for buffer in crossing) / costs.bus_bytes
        gpu += len(plan.workgroups) * costs.dispatch
        if gpu < cpu:  # only then is it worth compiling the probes
            gpu += (integer / costs.integer_operations + floating / costs.float_operations) / _KERNEL_EFFICIENCY
    if gpu >= cpu:
        raise Declined(
            f"auto: its island would take about {gpu * 1e3:.2g} ms on the GPU and {cpu * 1e3:.2g} ms on the CPU"
        )
