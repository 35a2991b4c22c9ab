"""Reports, notes and progress in the terminal. All text goes through `printable`, and none is read as markup."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import rich.progress
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from .report import Report, Table
from .text import printable

_PIPED_WIDTH = 200
_FIGURE_WIDTH = 8


def _text(content: object, style: str = "") -> Text:
    return Text(printable(content), style)


def note(message: object) -> None:
    """One line on standard error."""
    Console(stderr=True).print(_text(message), soft_wrap=True)


def progress(items: Sequence[Any], description: str) -> Iterable[Any]:
    console = Console(stderr=True)
    return rich.progress.track(items, description, console=console, transient=True) if console.is_terminal else items


def _print_table(console: Console, table: Table, top: int | None) -> None:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = [(index, column) for index, column in table.filled_columns() if column.in_terminal]
    shown = table.rows if table.is_whole else table.rows[:top]
    for index, column in columns:
        if column.figure:
            # Figures never wrap, but their titles may, which leaves the width to names.
            title = textwrap.wrap(column.title, _FIGURE_WIDTH, break_long_words=False)
            width = max(map(len, [*title, *(column.show(row[index]) for row in shown)]))
            grid.add_column(column.title, justify="right", width=width)
        else:
            grid.add_column(column.title, overflow="fold")
    for row in shown:
        grid.add_row(*(_text(column.show(row[index])) for index, column in columns))
    console.print(_text(table.title, "bold"))
    console.print(grid)
    if len(shown) < len(table.rows):
        console.print(_text(f"and {len(table.rows) - len(shown):,} more", "dim"))
    console.print()


def show(report: Report, top: int | None = None, stderr: bool = False) -> None:
    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    if report.title:
        console.print(_text(report.title, {None: "bold", True: "bold green", False: "bold red"}[report.passed]))
        facts = rich.table.Table.grid(padding=(0, 2))
        for fact in report.facts:
            facts.add_row(_text(fact.label, "dim"), _text(fact.value))
        if report.facts:
            console.print(facts)
        console.print()
    for table in report.tables:
        if table.rows and table.in_terminal:
            _print_table(console, table, top)
    for line in filter(None, [*report.notes, report.code]):
        console.print(_text(line), soft_wrap=True)
