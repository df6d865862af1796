"""`flask solidloop usage`, which prints the ledger's sums as a table, CSV or JSON."""

import csv
import io
import json
import re
from datetime import date, datetime
from decimal import Decimal

import click
from flask.cli import with_appcontext

from flask_solidloop.cli.moment import parse_utc_moment
from flask_solidloop.cli.terminal import escape_controls
from flask_solidloop.engine.api import usage as ledger
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.store.queries.charges import SUMS

Cell = str | int | None

# What a spreadsheet takes for a formula. An apostrophe too, so that no two names become one.
_NEEDS_APOSTROPHE = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|['\t\r\n]")


@click.command()
@click.option("--since", callback=parse_utc_moment, help="From then on: 30d, or a date in UTC.")
@click.option("--until", callback=parse_utc_moment, help="Up to then, which is left out.")
@click.option("--tenant", help="Only this tenant.")
@click.option(
    "--by",
    multiple=True,
    default=["tenant"],
    help="Any of tenant (the default), agent, model and day, with commas.",
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array, with costs as text.")
@with_appcontext
def usage(
    since: datetime | None,
    until: datetime | None,
    tenant: str | None,
    by: tuple[str, ...],
    as_csv: bool,
    as_json: bool,
) -> None:
    """Show the requests, tokens and cost of model turns, those of deleted loops too."""
    if as_csv and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    try:
        groups = ledger.groups(re.findall(r"[^,\s]+", ",".join(by).lower()))
        found = ledger.usage(current_runtime(), since, until, tenant, groups)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    names = [*groups, *SUMS]
    rows = [[_cell(getattr(row, name)) for name in names] for row in found]
    if as_json:
        click.echo(json.dumps([dict(zip(names, row, strict=True)) for row in rows], indent=2))
    elif as_csv:
        click.echo(_csv(names, rows).encode(), nl=False)
    else:
        click.echo(_table(names, rows) if rows else "Nothing was used.")


def _cell(value: Cell | date | Decimal) -> Cell:
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.isoformat() if isinstance(value, date) else value


def _csv(names: list[str], rows: list[list[Cell]]) -> str:
    def as_text(cell: Cell) -> Cell:
        return f"'{cell}" if isinstance(cell, str) and _NEEDS_APOSTROPHE.match(cell) else cell

    # Names are quoted, since a spreadsheet may also split at a semicolon or a tab.
    text = io.StringIO()
    csv.writer(text).writerow(names)
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(map(as_text, row) for row in rows)
    return text.getvalue()


def _table(names: list[str], rows: list[list[Cell]]) -> str:
    def shown(cell: Cell) -> str:
        if isinstance(cell, int):
            return f"{cell:,}"
        return "-" if cell is None else re.sub(r"\s", " ", escape_controls(cell))

    lines = [[name.removeprefix("tokens_") for name in names]]
    lines += [list(map(shown, row)) for row in rows]
    formats = [
        f"{'>' if name in SUMS else '<'}{max(map(len, column))}"
        for name, *column in zip(names, *lines, strict=True)
    ]
    return "\n".join("  ".join(map(format, line, formats)) for line in lines)
