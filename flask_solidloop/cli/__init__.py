"""`flask solidloop`."""

from typing import Any

import click
import psycopg
import sqlalchemy as sa
from flask.cli import AppGroup

from flask_solidloop.cli.bulk import resume, stop
from flask_solidloop.cli.doctor import doctor
from flask_solidloop.cli.export import export
from flask_solidloop.cli.maintenance import prune, reap
from flask_solidloop.cli.reencrypt import reencrypt
from flask_solidloop.cli.replay import replay
from flask_solidloop.cli.run import run
from flask_solidloop.cli.schema import install, upgrade
from flask_solidloop.cli.usage import usage
from flask_solidloop.cli.verify_reasoning import verify_reasoning
from flask_solidloop.cli.worker_command import worker
from flask_solidloop.errors import SolidLoopError


class _Commands(AppGroup):
    def invoke(self, ctx: click.Context) -> Any:
        """Run a command, and show errors that the user can fix without a traceback."""
        try:
            return super().invoke(ctx)
        except SolidLoopError as error:
            raise click.ClickException(str(error)) from error
        except (sa.exc.OperationalError, psycopg.OperationalError) as error:
            raise click.ClickException(
                f"{error.__cause__ or error}\n"
                "Check that SQLALCHEMY_DATABASE_URI names a running database."
            ) from error


commands = _Commands(
    "solidloop",
    [
        upgrade,
        install,
        worker,
        run,
        resume,
        stop,
        reap,
        prune,
        usage,
        doctor,
        replay,
        export,
        verify_reasoning,
    ],
    help="Run and look after durable agents.",
)
commands.add_command(reencrypt)
