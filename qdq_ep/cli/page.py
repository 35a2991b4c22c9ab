"""A report as one HTML page that needs no network. Its data is JSON, which the script puts in the page as text."""

from pathlib import Path
from typing import Any

import jinja2

from .output import plain
from .report import Report, Table
from .text import printable


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _readable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_readable(item) for item in value]
    return printable(value) if isinstance(value, str) else value


def _table(table: Table) -> dict[str, Any]:
    """A cell of figures has what it shows and what it sorts by."""
    shown = [(index, column) for index, column in table.filled_columns() if column.in_page]
    return {
        "title": table.title,
        "caption": table.caption,
        "columns": [{"title": c.title, "figures": bool(c.figure), "clipped": c.is_clipped} for _, c in shown],
        "rows": [[[c.show(row[i]), row[i] if c.figure else None] for i, c in shown] for row in table.rows],
    }


def render(report: Report, command: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    data = {
        "charts": [chart._asdict() for chart in report.charts if chart.data],
        "tables": [_table(table) for table in report.tables if table.rows],
    }
    return environment.get_template("page.html").render(
        report=report, command=command, model=Path(report.subject).name, data=_readable(plain(data))
    )
