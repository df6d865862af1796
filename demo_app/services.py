"""What `python -m demo_app` keeps running. In production these are your platform's job."""

import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from flask import Flask
from werkzeug.serving import make_server

from flask_solidloop import ConfigurationError
from flask_solidloop.testing import LocalPostgres

DATABASE = "solidloop_demo"

# The shell becomes the worker, and leaves a watcher that signals it when our pipe closes.
UNTIL_STDIN_CLOSES = '{ (read _ <&3; kill 0) & } 3<&0; exec "$@"'


@contextmanager
def database(data: Path) -> Iterator[str]:
    """Our own PostgreSQL, or a database of our own on the server of `DATABASE_URL`."""
    if server_url := os.environ.get("DATABASE_URL", "").strip():
        yield database_beside(server_url)
    else:
        with LocalPostgres(data / "postgres") as server:
            yield server.url


def database_beside(server_url: str) -> str:
    try:
        server = sa.make_url(server_url).set(drivername="postgresql+psycopg")
        engine = sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
        with engine.connect() as connection:
            if DATABASE not in connection.scalars(sa.text("SELECT datname FROM pg_database")).all():
                connection.execute(sa.text(f"CREATE DATABASE {DATABASE}"))
    except sa.exc.SQLAlchemyError as error:
        raise ConfigurationError(
            f"The demo could not use DATABASE_URL: {error.args[0]}\n"
            "Correct it, or unset it and the demo starts a PostgreSQL of its own."
        ) from None
    url = server.set(database=DATABASE).difference_update_query(["dbname"])
    return url.render_as_string(hide_password=False)


@contextmanager
def serve(app: Flask, port: int) -> Iterator[str]:
    """Serves the app on loopback from a thread, and yields its address."""
    server = make_server("127.0.0.1", port, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


@contextmanager
def worker() -> Iterator[subprocess.Popen[bytes]]:
    """Runs `flask solidloop worker` until its `with` block ends, or this process does."""
    command = [sys.executable, "-m", "flask", "--app", "demo_app", "solidloop", "worker"]
    process = subprocess.Popen(
        ["/bin/sh", "-c", UNTIL_STDIN_CLOSES, "worker", *command],
        cwd=Path(__file__).parents[1],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        # Popen's own `with` does not wait after Ctrl-C, and the database must outlast the worker.
        process.communicate()


def secret(path: Path) -> str:
    """Made once and kept, so that a sign-in and a connected MCP client outlive a restart."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(f"demo-{secrets.token_urlsafe(24)}")
    return path.read_text().strip()
