"""`flask solidloop resume` and `stop`, for all the loops that match a filter."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

import click
import sqlalchemy as sa
from flask.cli import with_appcontext

from flask_solidloop.cli.agent_name import find_agent
from flask_solidloop.cli.moment import parse_moment
from flask_solidloop.cli.terminal import escape_controls
from flask_solidloop.engine.api.bulk import Attempt, LoopControl, Result, apply_to_each
from flask_solidloop.engine.runtime import Runtime, current_runtime
from flask_solidloop.engine.state import controls
from flask_solidloop.errors import did_you_mean
from flask_solidloop.store.queries import selection
from flask_solidloop.store.states import Reason

MAX_NAMED = 20
PROGRESS_EVERY = 500
"""Where there is no terminal for a bar, a line is printed after this many loops."""


def _parse_reasons(context: click.Context, option: Any, typed: Sequence[str]) -> list[Reason]:
    """Takes a reason as the admin shows it too, with spaces."""
    names = [re.sub(r"[\s-]+", "_", n.strip().lower()) for each in typed for n in each.split(",")]
    for name in names:
        if name not in list(Reason):
            hint = did_you_mean(name, map(str, Reason))
            raise click.BadParameter(f"There is no reason {name!r}. {hint}")
    return list(map(Reason, names))


def _filtered_command(since_help: str) -> Callable[[Callable[..., None]], click.Command]:
    options = [
        click.Option(
            ["--agent", "agents"],
            multiple=True,
            metavar="NAME",
            help="Only this agent's loops. Repeat it for several.",
        ),
        click.Option(
            ["--reason", "reasons"],
            multiple=True,
            metavar="REASON",
            callback=_parse_reasons,
            help="Only those paused or failed for this reason. Repeat it for several.",
        ),
        click.Option(["--since"], metavar="TIME", callback=parse_moment, help=since_help),
        click.Option(["--all", "everything"], is_flag=True, help="Go ahead with no filter."),
        click.Option(["--dry-run"], is_flag=True, help="Count the loops, and change nothing."),
    ]
    return click.command(params=options)


@_filtered_command("Only those that failed or paused since then: 2h, 3d, or an ISO date.")
@with_appcontext
def resume(**options: Any) -> None:
    """Resume the paused and failed loops that match a filter.

    A loop that was paused by request, frozen or forked is taken only if --reason names that.
    """
    _run(controls.resume, selection.to_resume, "Resumed", **options)


@_filtered_command("Only those that were started since then: 2h, 3d, or an ISO date.")
@with_appcontext
def stop(**options: Any) -> None:
    """Stop the unfinished loops that match a filter, and their children.

    A failed loop is taken only if --reason names its reason.
    """
    _run(controls.stop, selection.to_stop, "Stopped", **options)


def _run(
    control: LoopControl,
    select: Callable[[Sequence[str], Sequence[Reason], datetime | None], selection.Condition],
    done: str,
    *,
    agents: Sequence[str],
    reasons: Sequence[Reason],
    since: datetime | None,
    everything: bool,
    dry_run: bool,
) -> None:
    if not (agents or reasons or since or everything):
        raise click.UsageError("Say which loops with --agent, --reason or --since, or pass --all.")
    runtime = current_runtime()
    with runtime.engine.connect() as connection:
        runtime.require_schema(connection)
        condition = select([_agent(runtime, connection, name) for name in agents], reasons, since)
        ids, groups = selection.ids(connection, condition), selection.summary(connection, condition)
    when = f" since {since.isoformat(' ', 'seconds')}" if since else ""
    click.echo(f"Loops that match{when}: {len(ids):,}")
    for agent, status, reason, count in groups:
        click.echo(f"{count:>9,}  {agent}, {status}" + (f": {reason}" if reason else ""))
    if dry_run or not ids:
        return click.echo("Nothing was changed.")

    results, left = Counter[Result](), list[Attempt]()
    attempts = apply_to_each(runtime, control, condition, ids)
    with click.progressbar(
        attempts, len(ids), label="Working", show_pos=True, file=sys.stderr
    ) as bar:
        for number, attempt in enumerate(bar, 1):
            results[attempt.result] += 1
            left += [attempt] if attempt.why else []
            if number % PROGRESS_EVERY == 0 and not sys.stderr.isatty():
                click.echo(f"{number:,} of {len(ids):,}", err=True)
    click.echo(f"{done} {results[Result.DONE]:,}.")
    if changed := results[Result.NO_LONGER_MATCHES]:
        click.echo(f"{changed:,} had followed a parent, or changed otherwise, before their turn.")
    for attempt in left[:MAX_NAMED]:
        click.echo(escape_controls(f"Left loop {attempt.loop_id}: {attempt.why}"), err=True)
    if left:
        raise click.ClickException(f"Left {len(left):,} unchanged. Run this again to retry them.")
    return None


def _agent(runtime: Runtime, connection: sa.Connection, typed: str) -> str:
    """An agent that the app has lost may still have loops."""
    return typed if selection.has_agent(connection, typed) else find_agent(runtime, typed).name
