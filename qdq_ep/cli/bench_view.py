"""The report of `bench`."""

from ..tools.bench.benchmark import Benchmark
from . import text
from .report import Column, Report, Table


def report(result: Benchmark) -> Report:
    times = [Column(title, text.seconds) for title in ("median", "p10", "p90", "first result")]
    columns = [Column("contestant"), *times, Column("runs", text.count), Column("note")]
    rows = [
        (c.name, c.median, c.p10, c.p90, c.first_result, c.runs or None, c.note if c.runs else f"unavailable: {c.note}")
        for c in result.contestants
    ]
    title = f"qdq_ep runs at {result.speedup:.2f}x the speed of {result.fastest_peer}" if result.speedup else "No ratio"
    return Report(title, result.model, tables=[Table("From numpy to numpy", columns, rows)])
