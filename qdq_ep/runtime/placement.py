"""The device that a graph gets, and its claims there; or the reason that it gets none."""

import functools
from typing import NamedTuple

from ..errors import Cause, GpuFault, InputError, Reason, warn
from ..gpu.adapters import Adapter, find_adapter, open_device
from ..gpu.assumptions import broken_assumptions
from ..gpu.calibration import calibration
from ..gpu.device import Device
from ..graph.graph import Evaluate, Graph
from ..lowering.claims import PLACEMENTS, Claims
from .settings import Settings


class Placement(NamedTuple):
    adapter: Adapter | None = None
    device: Device | None = None
    claims: Claims | None = None
    cpu_reason: Reason | None = None  # why everything runs on the CPU


@functools.cache
def say_once(message: str) -> None:
    warn(message)


def _on_the_cpu(adapter: Adapter | None, reason: str, code: Cause) -> Placement:
    say_once(f"qdq_ep runs everything on the CPU: {reason}")
    return Placement(adapter, cpu_reason=Reason(reason, code))


def place(graph: Graph, settings: Settings, evaluate: Evaluate) -> Placement:
    """With a device, the graph's constants are folded too."""
    if (placement := settings.placement) not in PLACEMENTS:
        raise InputError(f"placement is {placement!r}, not one of {', '.join(PLACEMENTS)}")
    if settings.cpu_only:
        return Placement(cpu_reason=Reason(settings.cpu_only))
    adapter = find_adapter(settings.adapter, uses_software=placement != "auto")
    if adapter is None:
        return _on_the_cpu(None, "no WebGPU adapter was found", Cause.NO_ADAPTER)
    if adapter.is_software and placement == "auto":
        reason = f"{adapter} is a software adapter, slower than the CPU; placement 'all' uses it anyway"
        return _on_the_cpu(adapter, reason, Cause.SOFTWARE_ADAPTER)
    try:
        device = open_device(adapter)
        if placement == "auto":
            calibration(device).prepare()
    except GpuFault as fault:
        return _on_the_cpu(adapter, f"{adapter} cannot be opened: {fault}", Cause.NO_ADAPTER)

    graph.fold_constants(evaluate, keep_weights=placement != "qdq")
    claims = Claims(graph, placement)
    try:  # an adapter takes its known-answer test only once a model has work for it
        broken = broken_assumptions(device) if claims.claimed else None
    except GpuFault as fault:
        return _on_the_cpu(adapter, f"{adapter} cannot run its known-answer test: {fault}", Cause.FLAWED_ADAPTER)
    return Placement(adapter, device, Claims(graph, placement, broken) if broken else claims)
