"""`flask solidloop prune` and `reap`, which workers also do by themselves."""

import sys
from itertools import islice

import click
from flask.cli import with_appcontext

from flask_solidloop.engine.maintenance import reaper, retention
from flask_solidloop.engine.runtime import current_runtime

MAX_NAMED = 20


@click.command()
@click.option("--dry-run", is_flag=True, help="Count what is due, and delete nothing.")
@with_appcontext
def prune(dry_run: bool) -> None:
    """Delete what is older than the retention settings allow. Workers do this by themselves."""
    runtime = current_runtime()
    if not retention.retentions(runtime.settings):
        return click.echo(
            "All is kept. To prune, set SOLIDLOOP_EVENT_RETENTION, SOLIDLOOP_LOOP_RETENTION or "
            "SOLIDLOOP_MCP_INBOUND_SESSION_RETENTION."
        )
    due, pruned = retention.count(runtime), retention.Pruned()
    if dry_run:
        return click.echo(f"Would delete {due}, but for any that your foreign keys hold.")

    with click.progressbar(length=due.total, label="Pruning", file=sys.stderr) as bar:
        for size in retention.batches(runtime, pruned):
            bar.update(size)
    for row, table in islice(pruned.held.items(), MAX_NAMED):
        click.echo(f"Kept {row}: a row of {table} refers to it.")
    if pruned.held:
        click.echo(
            f"Kept {len(pruned.held):,} in all. To let them go, declare those foreign keys with "
            'ondelete="SET NULL" or "CASCADE".'
        )
    return click.echo(f"Deleted {pruned}.")


@click.command()
@with_appcontext
def reap() -> None:
    """Repair what dead workers and lost jobs left behind. Workers do this by themselves."""
    repairs = reaper.reap(current_runtime())
    for repair in repairs:
        click.echo(f"Repaired {repair}.")
    if not repairs:
        click.echo("Nothing to repair.")
