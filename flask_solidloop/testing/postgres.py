"""Empty PostgreSQL databases that are thrown away after use."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from flask_solidloop.testing.launcher import LocalPostgres


@contextmanager
def temporary_postgres() -> Iterator[str]:
    """Yields the SQLAlchemy URL of an empty database, and removes it afterwards.

    With `DATABASE_URL` set, that is a new database on that server, and the one that the URL names
    is left alone. Otherwise it is on a server that is started for the purpose.
    """
    if server_url := os.environ.get("DATABASE_URL", "").strip():
        with temporary_database(server_url) as url:
            yield url
    else:
        with LocalPostgres(fsync=False, settings={"max_connections": 300}) as server:
            yield server.url


@contextmanager
def temporary_database(server_url: str, *, template: str = "template0") -> Iterator[str]:
    """Yields the URL of a new database beside that of `server_url`, copied from `template`."""
    server = sa.make_url(server_url).set(drivername="postgresql+psycopg")
    engine = sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    name = f"solidloop_test_{secrets.token_hex(6)}"
    source = engine.dialect.identifier_preparer.quote(template)
    # A `dbname` in the query would win over the path, and lead back to the user's own data.
    url = server.set(database=name).difference_update_query(["dbname"])
    with engine.connect() as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {source}")
    try:
        yield url.render_as_string(hide_password=False)
    finally:
        with engine.connect() as connection:
            connection.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")
