"""`flask solidloop install` and `upgrade`: the two ways to create and migrate our tables."""

from pathlib import Path

import click
import psycopg
import sqlalchemy as sa
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from flask import current_app
from flask.cli import with_appcontext

from flask_solidloop.store import migrations


@click.command()
@click.option("-d", "--directory", help="The app's migrations, as for `flask db`.")
@with_appcontext
def install(directory: str | None) -> None:
    """Add a revision to the app's migrations, so that `flask db upgrade` covers our tables."""
    pinned = migrations.head()
    name = f"solidloop_{pinned}"
    history = _host_history(directory)
    if any(script.revision == name for script in history.walk_revisions()):
        click.echo(f"Revision {name} is already in {history.dir}. Nothing to add.")
        return
    try:
        history.generate_revision(
            name,
            "Upgrade the Flask-SolidLoop tables",
            imports="from flask_solidloop import upgrade_schema",
            upgrades=f'upgrade_schema("{pinned}")',
            downgrades="pass  # The tables stay, with their data.",
        )
    except CommandError as error:
        raise click.ClickException(f"{error}\nSee `flask db heads` and `flask db merge`.") from None
    click.echo(f"Added revision {name}. Commit it, and run `flask db upgrade`.")


def _host_history(directory: str | None) -> ScriptDirectory:
    if "migrate" not in current_app.extensions:
        raise click.ClickException(
            "This app does not use Flask-Migrate. Add `Migrate(app, db)` and run `flask db init`, "
            "or leave this command out and run `flask solidloop upgrade`."
        )
    config = current_app.extensions["migrate"].migrate.get_config(directory)
    if not Path(config.config_file_name).exists():
        raise click.ClickException(
            f"Found no {config.config_file_name}. Run `flask db init` first, or pass --directory."
        )
    return ScriptDirectory.from_config(config)


@click.command()
@with_appcontext
def upgrade() -> None:
    """Create Flask-SolidLoop's tables, or bring them up to date."""
    try:
        applied = migrations.upgrade(current_app.extensions["solidloop"].db.engine)
    except (sa.exc.DBAPIError, psycopg.Error) as error:
        raise click.ClickException(
            f"The upgrade failed: {error.__cause__ or error}\n"
            "Check that SQLALCHEMY_DATABASE_URI names a running database in which its role may "
            "create schemas, then run this again."
        ) from error
    for revision in applied:
        click.echo(f"Applied revision {revision}.")
    click.echo("The Flask-SolidLoop tables are up to date.")
