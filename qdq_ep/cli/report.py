"""What a view says about a result, apart from whether a terminal or a page shows it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Column(NamedTuple):
    title: str
    figure: Callable[[Any], str] | None = None  # how a number reads; None for text
    in_terminal: bool = True
    in_page: bool = True
    is_clipped: bool = False  # to one short line on a page, with the rest under the pointer

    def show(self, value: Any) -> str:
        return "" if value is None else (self.figure or str)(value)


class Table(NamedTuple):
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]]  # worst first
    caption: str = ""
    in_terminal: bool = True
    is_whole: bool = False  # whether the terminal prints every row

    def filled_columns(self) -> list[tuple[int, Column]]:
        """With their places in a row."""
        return [(i, column) for i, column in enumerate(self.columns) if any(r[i] not in (None, "") for r in self.rows)]


class Fact(NamedTuple):
    label: str
    value: str


class Chart(NamedTuple):
    kind: str  # the function in charts.js that draws it
    title: str
    caption: str
    data: Any


@dataclass
class Report:
    title: str = ""
    subject: str = ""
    passed: bool | None = None
    facts: list[Fact] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    code: str = ""  # for the reader to copy
