"""A real PgBouncer, on a socket in a private folder."""

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
import sqlalchemy as sa

from tests.harness.waiting import until

UNPREPARED = {"connect_args": {"prepare_threshold": None}}

# Fewer server connections than a worker has clients, so that each passes from hand to hand.
CONFIG = """
[databases]
{database} = {server}
[pgbouncer]
unix_socket_dir = {folder}
listen_port = 6432
auth_type = any
pool_mode = {mode}
default_pool_size = 4
{prepared}
"""


@contextmanager
def pgbouncer(database_url, mode="transaction"):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "These tests need PgBouncer: apt-get install pgbouncer"
    with psycopg.connect(database_url.replace("+psycopg", "")) as direct:
        info, database = direct.info, direct.info.dbname
        server = {name: getattr(info, name) for name in ("host", "port", "user", "password")}
    version = subprocess.check_output([program, "--version"], text=True).split()[1]
    can_prepare = [int(part) for part in version.split(".")[:2]] >= [1, 21]

    # Not TMPDIR: a socket's path is short, and `nobody` has to reach it.
    with tempfile.TemporaryDirectory(prefix="solidloop-pgbouncer-", dir="/tmp") as folder:
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            CONFIG.format(
                database=database,
                server=" ".join(f"{name}='{value}'" for name, value in server.items() if value),
                folder=folder,
                mode=mode,
                prepared="max_prepared_statements = 0" * can_prepare,
            )
        )
        with subprocess.Popen([program, config], cwd=folder, **_account(folder)) as process:
            try:
                until(lambda: Path(folder, ".s.PGSQL.6432").exists() or process.poll() is not None)
                assert process.poll() is None, "PgBouncer did not start"
                query = {"host": folder, "port": "6432"}
                url = sa.URL.create("postgresql+psycopg", "app", database=database, query=query)
                yield str(url)
            finally:
                process.kill()


def _account(folder):
    """It refuses to run as root."""
    if os.geteuid():
        return {}
    nobody = pwd.getpwnam("nobody")
    for path in [folder, *Path(folder).iterdir()]:
        os.chown(path, nobody.pw_uid, nobody.pw_gid)
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
