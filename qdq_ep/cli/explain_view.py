"""The report of `explain`."""

from collections import Counter
from collections.abc import Sequence

from ..runtime.explain import NodeRecord
from ..tools.explain.explanation import Explanation, IslandSummary
from . import text
from .report import Chart, Column, Fact, Report, Table

_PROVIDER_ORDER = ("cpu", "wgpu", "folded")


def _ops(island: IslandSummary) -> str:
    return text.some([f"{count} {op_type}" for op_type, count in island.op_types.items()], 4)


def _nodes(title: str, records: Sequence[NodeRecord], in_terminal: bool) -> Table:
    columns = [Column("node"), Column("op"), Column("provider"), Column("island", str), Column("kernel or reason")]
    rows = [(r.name, r.op_type, r.provider, r.island, r.kernel or r.reason) for r in records]
    return Table(title, columns, rows, in_terminal=in_terminal)


def headline(result: Explanation) -> str:
    counts = Counter(record.provider for record in result.nodes)
    islands = text.plural(sum(island.provider == "wgpu" for island in result.islands), "island")
    on_gpu = f"{text.plural(counts['wgpu'], 'node')} on the GPU" + f" in {islands}" * bool(counts["wgpu"])
    return f"{on_gpu}, {counts['cpu']:,} on the CPU, {counts['folded']:,} folded"


def kernels(result: Explanation) -> Table:
    on_gpu = [record for record in result.nodes if record.provider == "wgpu"]
    rows = [
        (kernel, count, text.some(list(dict.fromkeys(r.op_type for r in on_gpu if r.kernel == kernel)), 5))
        for kernel, count in Counter(record.kernel for record in on_gpu).most_common()
    ]
    return Table("Kernel variants", [Column("kernel"), Column("nodes", text.count), Column("ops")], rows)


def blocking(result: Explanation) -> Report:
    """Every node that keeps the model from running wholly on the GPU."""
    title = f"--require-gpu: {text.plural(len(result.blocking), 'node')} on the CPU"
    return Report(title, passed=False, tables=[_nodes("Blocking nodes", result.blocking, True)])


def report(result: Explanation, every_node: bool = False) -> Report:
    moved: Counter[tuple[int, str]] = Counter()
    for crossing in result.crossings:
        moved[crossing.island, crossing.direction] += crossing.bytes
    refusals = Table(
        "Why nodes are on the CPU",
        [Column("cause"), Column("count", text.count), Column("nodes"), Column("splits"), Column("what would lift it")],
        [
            (
                r.cause,
                len(r.nodes),
                text.some(r.nodes, 2),
                text.some([f"{a} from {b}" for a, b in r.splits], 3),
                r.remedy,
            )
            for r in result.refusals
        ],
        "Splits names the GPU islands that a cause keeps apart.",
    )
    islands = Table(
        "Islands",
        [Column("island", str), Column("provider"), Column("nodes", text.count), Column("dispatches", text.count)]
        + [Column("ops")],
        [(i.index, i.provider, len(i.nodes), i.dispatches or None, _ops(i)) for i in result.islands],
    )
    crossings = Table(
        "Tensors that cross",
        [Column("tensor"), Column("made by"), Column("direction"), Column("island", str), Column("type")]
        + [Column("size", text.size)],
        [
            (c.tensor, c.node, c.direction, c.island, text.tensor_type(c.dtype, c.shape), c.bytes)
            for c in result.crossings
        ],
    )
    nodes = _nodes("Nodes", sorted(result.nodes, key=lambda r: _PROVIDER_ORDER.index(r.provider)), every_node)
    picture = [
        {
            "index": island.index,
            "provider": island.provider,
            "weight": len(island.nodes),
            "size": text.plural(len(island.nodes), "node"),
            "span": " … ".join(dict.fromkeys(island.nodes[:1] + island.nodes[-1:])),
            "detail": text.some(island.causes, 2) or _ops(island),
            "upload": text.size(moved[island.index, "upload"]),
            "readback": text.size(moved[island.index, "readback"]),
        }
        for island in result.islands
    ]
    totals = {way: sum(c.bytes for c in result.crossings if c.direction == way) for way in ("upload", "readback")}
    return Report(
        headline(result),
        result.model,
        facts=[
            Fact("Adapter", result.adapter or "none in use"),
            Fact("Placement", result.placement),
            Fact("Each run moves", f"{text.size(totals['upload'])} up, {text.size(totals['readback'])} back"),
        ],
        charts=[Chart("islands", "Islands in graph order", "Arrows carry the bytes that cross on each run.", picture)],
        tables=[refusals, islands, crossings, kernels(result), nodes._replace(is_whole=True)],
    )
