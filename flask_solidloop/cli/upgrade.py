"""`flask solidloop upgrade`."""

import click
import psycopg
import sqlalchemy as sa
from flask import current_app
from flask.cli import with_appcontext

from flask_solidloop.store import migrations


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
