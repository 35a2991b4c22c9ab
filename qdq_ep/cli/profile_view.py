"""The report of `profile`."""

from collections import defaultdict
from dataclasses import asdict

from ..tools.profile.kernel_times import KernelProfile
from ..tools.profile.profiling import OVERLAP, Ceilings, Profile
from . import text
from .report import Chart, Column, Fact, Report, Table

_HOST_CLOCK = (
    "This adapter has no usable timestamps, so kernels are timed by the host's clock, and each includes a round trip."
)


def _ceilings(ceilings: Ceilings) -> dict[str, float]:
    rates = {
        "int8 matrices": ceilings.integer_matrix_operations_per_second,
        "float16 matrices": ceilings.half_matrix_operations_per_second,
        "int8": ceilings.integer_operations_per_second,
        "float32": ceilings.float_operations_per_second,
    }
    return {kind: rate for kind, rate in rates.items() if rate}


def _rate(kernel: KernelProfile) -> str | None:
    if kernel.bound == "compute" and kernel.operations_per_second:
        return text.throughput(kernel.operations_per_second)
    return text.bandwidth(kernel.bytes_per_second) if kernel.bytes_per_second else None


def _kernels(result: Profile) -> Table:
    total = sum(kernel.seconds.median for kernel in result.kernels) or 1
    columns = [
        Column("node"),
        Column("kernel"),
        Column("median", text.seconds),
        Column("spread", text.seconds),
        Column("share", text.share),
        Column("rate", in_page=False),
        Column("memory", text.bandwidth, in_terminal=False),
        Column("arithmetic", text.throughput, in_terminal=False),
        Column("of ceiling", text.share),
        Column("bound by", in_terminal=False),
        Column("fused with", in_terminal=False, is_clipped=True),
    ]
    rows = [
        (
            k.node,
            k.kernel if k.provider == "wgpu" else f"onnxruntime {k.kernel}",
            k.seconds.median,
            k.seconds.p90 - k.seconds.p10,
            k.seconds.median / total,
            _rate(k),
            k.bytes_per_second,
            k.operations_per_second,
            k.share_of_ceiling,
            k.bound,
            ", ".join(node for node in k.nodes if node != k.node),
        )
        for k in result.kernels
    ]
    return Table("Kernels", columns, rows, "The spread is from the 10th to the 90th percentile.")


def _by_time(result: Profile) -> list[str]:
    """The kernel variants, in the order that gives each its colour."""
    totals: dict[str, float] = defaultdict(float)
    for kernel in result.kernels:
        totals[kernel.kernel] += kernel.seconds.median
    return sorted(totals, key=lambda name: -totals[name])


def _roofline(result: Profile, ceilings: Ceilings) -> Chart:
    points = [
        {
            "name": kernel.node,
            "kernel": kernel.kernel,
            "x": kernel.operations / kernel.bytes,
            "y": kernel.operations_per_second,
            "seconds": kernel.seconds.median,
            "detail": f"{kernel.kernel}, {text.seconds(kernel.seconds.median)}, {_rate(kernel)}",
        }
        for kernel in result.kernels
        if kernel.operations and kernel.bytes
    ]
    roofs = [{"rate": rate, "label": f"{kind} {text.throughput(rate)}"} for kind, rate in _ceilings(ceilings).items()]
    memory = {"rate": ceilings.bytes_per_second, "label": text.bandwidth(ceilings.bytes_per_second)}
    caption = "Kernels that multiply, under this adapter's measured ceilings. A dot's area is its time."
    data = {"points": points, "roofs": roofs, "memory": memory, "kernels": _by_time(result)}
    return Chart("roofline", "Roofline", caption, points and data)


def report(result: Profile) -> Report:
    wall = result.wall
    facts = [
        Fact("Adapter", result.adapter or "none in use"),
        Fact("Q and DQ", f"{text.share(result.lone_qdq_share)} lone, {text.share(result.fused_qdq_share)} fused"),
    ]
    spans = [asdict(span) | {"time": text.seconds(span.seconds)} for span in result.timeline]
    timeline = spans and {"spans": spans, "kernels": _by_time(result)}
    charts = [Chart("timeline", "Timeline", "A typical run: the median of each part, laid end to end.", timeline)]
    if ceilings := result.ceilings:
        rates = [f"{text.throughput(rate)} {kind}" for kind, rate in _ceilings(ceilings).items()]
        facts += [
            Fact("Ceilings", ", ".join([text.bandwidth(ceilings.bytes_per_second), *rates])),
            Fact("Peak GPU memory", f"{text.size(result.peak_gpu_bytes)} ({text.size(result.weight_bytes)} weights)"),
            Fact("Each run moves", f"{text.size(result.upload_bytes)} up, {text.size(result.readback_bytes)} back"),
        ]
        charts.append(_roofline(result, ceilings))
    times = [Column("time", text.seconds), Column("of wall time", text.share)]
    parts = [(part, time, time / wall.median) for part, time in result.parts.items() if time]
    totals = [(t.op_type, t.provider, t.kernels, t.seconds, t.seconds / wall.median) for t in result.op_types]
    return Report(
        f"{text.seconds(wall.median)} a run (p10 {text.seconds(wall.p10)}, p90 {text.seconds(wall.p90)})",
        result.model,
        facts=facts,
        charts=charts,
        tables=[
            Table(
                "Parts of a run",
                [Column("part"), *times],
                sorted(parts, key=lambda row: -row[1]),
                "Overlap is time that two parts share, and what timing them alone adds." * (result.parts[OVERLAP] < 0),
            ),
            Table("Op types", [Column("op"), Column("provider"), Column("kernels", text.count), *times], totals),
            _kernels(result),
        ],
        notes=[_HOST_CLOCK] if result.clock == "host" else [],
    )
