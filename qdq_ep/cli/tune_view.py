"""The report of `tune`."""

from ..tools.tune import Tuning
from . import text
from .report import Column, Fact, Report, Table


def report(result: Tuning) -> Report:
    changed = [kernel for kernel in result.kernels if kernel.winner != kernel.default]
    columns = [Column("kernel"), Column("dispatches", text.count), Column("default", text.seconds)]
    columns += [Column("tuned", text.seconds), Column("configuration")]
    rows = [(k.kernel, k.dispatches, k.default_seconds, k.winner_seconds, k.winner) for k in changed]
    times = f"{text.seconds(result.default_seconds)} by default, {text.seconds(result.winner_seconds)} tuned"
    kept = f"nowhere: {result.unsaved}" if result.unsaved else result.folder
    return Report(
        f"{len(changed)} of {text.plural(len(result.kernels), 'kernel')} got a faster configuration",
        result.model,
        facts=[
            Fact("Adapter", result.adapter or "none in use"),
            Fact("In these kernels", times),
            Fact("Kept in", kept),
        ],
        tables=[Table("Largest gain first", columns, rows)],
        notes=[
            f"{k.kernel} gave other results with {config}, which is left out."
            for k in result.kernels
            for config in k.wrong
        ],
    )
