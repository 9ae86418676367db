"""Renders the records in bench/results/ through the templates in bench/templates/."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jinja2

ROOT = Path(__file__).resolve().parents[1]
RECORDS = ROOT / "bench" / "results"
BEGIN, END = "<!-- bench/results.py writes from here -->\n", "<!-- to here -->\n"  # in the README

Row = Mapping[str, Any]


def table(rows: Iterable[Row], columns: Mapping[str, str], sparse: bool = False) -> str:
    """A Markdown table. Each column has a title, and a format string over a row's keys.

    A cell is empty if its row lacks a key. A column is set to the right if it formats a number.
    Only a `sparse` table may have a column that is all empty.
    """

    def cell(form: str, row: Row) -> str:
        try:
            return form.format_map(row)
        except KeyError:
            return ""

    cells = [[cell(form, row) for form in columns.values()] for row in rows]
    unfilled = [title for i, title in enumerate(columns) if not any(c[i] for c in cells)]
    if unfilled and not sparse:
        raise ValueError(f"no row has a value for {unfilled}")
    head, *body = (f"| {' | '.join(line)} |" for line in [list(columns), *cells])
    rule = "".join("--:|" if ":" in form else "---|" for form in columns.values())
    return "\n".join([head, f"|{rule}", *body])


def grid(rows: Iterable[Row], corner: str, down: str, across: str, value: str) -> str:
    """A table with a line for each `down` and a column for each `across`: all format strings."""
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        line = lines.setdefault(down.format_map(row), {})
        line[across.format_map(row)] = value.format_map(row)
    titles = list(dict.fromkeys(title for line in lines.values() for title in line))
    return table(
        (
            {"label": label} | {f"c{titles.index(title)}": text for title, text in line.items()}
            for label, line in lines.items()
        ),
        {corner: "{label}"} | {title: f"{{c{index}:s}}" for index, title in enumerate(titles)},
    )


def where(rows: Iterable[Row], **wanted: object) -> list[Row]:
    """The rows that have these values. A list stands for any of its items."""
    allowed = {key: v if isinstance(v, list) else [v] for key, v in wanted.items()}
    return [row for row in rows if all(row.get(key) in v for key, v in allowed.items())]


def scaled(rows: Iterable[Row], key: str, factor: float) -> list[Row]:
    """The rows with one value in another unit."""
    return [{**row, key: row[key] * factor} for row in rows]


def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ROOT / "bench" / "templates"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    made.filters |= {"table": table, "grid": grid, "where": where, "scaled": scaled}
    return made


def rendered_pages() -> dict[Path, str]:
    """What docs/results.md and the README should hold."""
    records = {path.stem: json.loads(path.read_bytes()) for path in RECORDS.glob("*.json")}
    page, headline = (
        environment().get_template(name).render(records=records)
        for name in ("results.md.j2", "headline.md.j2")
    )
    before, rest = (ROOT / "README.md").read_text(encoding="utf-8").split(BEGIN)
    return {
        ROOT / "docs" / "results.md": page,
        ROOT / "README.md": before + BEGIN + headline + END + rest.split(END)[1],
    }
