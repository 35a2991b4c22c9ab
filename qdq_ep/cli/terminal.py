"""Reports, notes and progress in the terminal. All text goes through `printable`, and none is read as markup."""

from collections.abc import Callable, Iterable
from typing import Any

import rich.progress
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from .report import Report, Table
from .text import printable

_PIPED_WIDTH = 200


def _text(content: object, style: str = "") -> Text:
    return Text(printable(content), style)


def note(message: object) -> None:
    """One line on standard error."""
    Console(stderr=True).print(_text(message), soft_wrap=True)


def progress(description: str) -> Callable[[Any], Iterable[Any]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        return iter
    return lambda items: rich.progress.track(items, description, console=console, transient=True)


def _print_table(console: Console, table: Table, top: int | None) -> None:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in table.columns:
        if column.in_terminal:
            is_figure = bool(column.figure)
            grid.add_column(column.title, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold")
    shown = table.rows[:top]
    for row in shown:
        grid.add_row(*(_text(column.show(cell)) for column, cell in zip(table.columns, row) if column.in_terminal))
    console.print()
    console.print(_text(table.title, "bold"))
    console.print(grid)
    if len(shown) < len(table.rows):
        console.print(_text(f"and {len(table.rows) - len(shown):,} more (--top shows more)", "dim"))


def show(report: Report, top: int | None = None) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    console.print(_text(report.title, {None: "bold", True: "bold green", False: "bold red"}[report.passed]))
    facts = rich.table.Table.grid(padding=(0, 2))
    for fact in report.facts:
        facts.add_row(_text(fact.label, "dim"), _text(fact.value))
    if report.facts:
        console.print(facts)
    for table in report.tables:
        if table.rows and table.in_terminal:
            _print_table(console, table, top)
    if report.notes:
        console.print()
    for line in filter(None, [*report.notes, report.code]):
        console.print(_text(line), soft_wrap=True)
