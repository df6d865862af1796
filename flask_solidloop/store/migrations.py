"""Applies the revisions in migrations_template/, and checks that a database has them.

Revisions are numbered, and each is handed its `op`. Alembic's own `op` is a global, which the
host's migration is using when it calls ours.

One that sets `transactional = False` runs outside a transaction, to build an index concurrently.
It may be cut off and run again, so its statements say IF NOT EXISTS.
"""

import time
from functools import cache
from pathlib import Path

import alembic.op
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations
from alembic.script import Script, ScriptDirectory

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.models import SCHEMA
from flask_solidloop.store.transactions import driver_of

VERSION_TABLE = "solid_loop_version"
UPGRADE_LOCK = int.from_bytes(b"solidlp")

_PACKAGE = Path(__file__).parents[1]
_ABANDONED_INDEXES = f"""
    SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE relnamespace = to_regnamespace('{SCHEMA}') AND NOT indisvalid AND NOT EXISTS (
        SELECT FROM pg_stat_progress_create_index
        WHERE datname = current_database() AND coalesce(relid, indrelid) = indrelid)"""


@cache
def history() -> ScriptDirectory:
    """Our revisions. A wheel has them inside the package, and a checkout beside it."""
    inside = _PACKAGE / "migrations_template"
    return ScriptDirectory(inside if inside.is_dir() else _PACKAGE.with_name(inside.name))


def revisions() -> list[Script]:
    """The oldest first."""
    return sorted(history().walk_revisions(), key=lambda script: script.revision)


def head() -> str:
    return revisions()[-1].revision


def current_revision(connection: sa.Connection) -> str | None:
    return _context(connection).get_current_revision()


def check_schema(connection: sa.Connection) -> None:
    """Raises unless the tables are ready. Newer ones pass, for the sake of rolling deploys."""
    current = current_revision(connection)
    if current is None:
        raise ConfigurationError(
            "This database has no Flask-SolidLoop tables. Run `flask solidloop upgrade`."
        )
    if current < head():
        raise ConfigurationError(
            f"The Flask-SolidLoop tables are at revision {current}, and this version needs "
            f"{head()}. Run `flask solidloop upgrade`."
        )


def abandoned_indexes(connection: sa.Connection) -> list[str]:
    """What a concurrent build leaves when it is cut off: an index that no query may use."""
    return list(connection.exec_driver_sql(_ABANDONED_INDEXES).scalars())


def upgrade(connection: sa.Connection | sa.Engine, revision: str = "head") -> list[str]:
    """Applies what is missing up to `revision`, and returns the numbers of those applied.

    Each revision commits by itself, on a new connection to the same database.
    """
    target = head() if revision == "head" else revision
    if target not in (script.revision for script in revisions()):
        raise ConfigurationError(
            f"This version of Flask-SolidLoop has revisions up to {head()}, and no {revision!r}. "
            "Install a newer one."
        )
    wanted = [script for script in revisions() if script.revision <= target]
    return [script.revision for script in wanted if _apply(connection.engine, script)]


def upgrade_schema(revision: str) -> None:
    """Brings our tables up to `revision`, from inside a revision of the app's own history."""
    context = alembic.op.get_context()
    if context.as_sql:
        raise ConfigurationError(
            "Flask-SolidLoop's revisions cannot be printed with --sql. Run `flask solidloop "
            "upgrade`, and start the range of --sql after this revision."
        )
    # The host's earlier revisions commit first: their locks on our tables would block us for good.
    with context.autocommit_block():
        upgrade(alembic.op.get_bind(), revision)


def _apply(engine: sa.Engine, script: Script) -> bool:
    """False if the database already has this revision, perhaps from a racing upgrade."""
    with _connect(engine, "READ COMMITTED") as connection:
        _take_turn(connection)
        if script.revision <= (current_revision(connection) or ""):
            return False
        # IF NOT EXISTS would still ask for the right to create schemas.
        if not sa.inspect(connection).has_schema(SCHEMA):
            connection.execute(sa.schema.CreateSchema(SCHEMA))
        if getattr(script.module, "transactional", True):
            script.module.upgrade(Operations(_context(connection)))
        else:
            # This transaction holds the turn for as long as the build takes. The statement also
            # ends the snapshot that a driver's last query may keep, which the build would wait for.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            _apply_outside(engine, script)
        _context(connection).stamp(history(), script.revision)
        connection.commit()
        return True


def _apply_outside(engine: sa.Engine, script: Script) -> None:
    with _connect(engine, "AUTOCOMMIT") as outside:
        for index in abandoned_indexes(outside):  # IF NOT EXISTS would take it for finished.
            outside.exec_driver_sql(f"DROP INDEX CONCURRENTLY {index}")
        script.module.upgrade(Operations(_context(outside)))


def _connect(engine: sa.Engine, isolation_level: str) -> sa.Connection:
    """It prepares nothing, and so is not returned to the pool.

    A script of several statements cannot be prepared, and a prepared query keeps its snapshot
    after it has run, which a concurrent index would wait for.
    """
    connection = engine.execution_options(isolation_level=isolation_level).connect()
    driver_of(connection).prepare_threshold = None
    connection.detach()
    return connection


def _take_turn(connection: sa.Connection) -> None:
    # The lock ends with the transaction, so it works behind PgBouncer. It is polled because a
    # blocked statement keeps its snapshot, and the holder's concurrent index would wait for that.
    while not connection.exec_driver_sql(
        f"SELECT pg_try_advisory_xact_lock({UPGRADE_LOCK})"
    ).scalar():
        connection.rollback()  # So that it is not idle in a transaction while it waits.
        time.sleep(0.1)


def _context(connection: sa.Connection) -> MigrationContext:
    options = {"version_table": VERSION_TABLE, "version_table_schema": SCHEMA}
    return MigrationContext.configure(connection, opts=options)
