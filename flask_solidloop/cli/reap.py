"""`flask solidloop reap`."""

import click
from flask.cli import with_appcontext

from flask_solidloop.engine.maintenance import reaper
from flask_solidloop.engine.runtime import current_runtime


@click.command()
@with_appcontext
def reap() -> None:
    """Repair what dead workers and lost jobs left behind. Workers do this by themselves."""
    repairs = reaper.reap(current_runtime())
    for repair in repairs:
        click.echo(f"Repaired {repair}.")
    if not repairs:
        click.echo("Nothing to repair.")
