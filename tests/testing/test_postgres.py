import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.testing import LocalPostgres, temporary_postgres
from flask_solidloop.testing.binaries import bundled_binaries


def sql(url, statement):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


@pytest.fixture(scope="module")
def server():
    with LocalPostgres(fsync=False, settings={"work_mem": "7MB"}) as server:
        yield server


def test_settings_reach_the_server_and_it_opens_no_port(server):
    assert sql(server.url, "SHOW work_mem") == "7MB"
    assert sql(server.url, "SHOW listen_addresses") == ""


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_committed_rows_outlive_a_restart(server, ending):
    sql(server.url, f"CREATE TABLE {ending} AS SELECT 7")
    getattr(server, ending)()
    with pytest.raises(sa.exc.OperationalError):
        sql(server.url, "SELECT 1")
    server.start()
    assert sql(server.url, f"TABLE {ending}") == 7


@pytest.mark.parametrize(
    ("scheme", "query"), [("postgres", ""), ("postgresql+psycopg", "&dbname=postgres")]
)
def test_the_database_of_database_url_is_left_alone(server, monkeypatch, scheme, query):
    monkeypatch.setenv("DATABASE_URL", server.url.replace("postgresql+psycopg", scheme) + query)
    with temporary_postgres() as url:
        sql(url, "CREATE TABLE scribble ()")
        assert sql(server.url, "SELECT to_regclass('scribble')") is None
    assert sql(server.url, "SELECT count(*) FROM pg_database WHERE NOT datistemplate") == 1


def test_the_bundled_server_keeps_data_in_a_private_path_with_a_space(tmp_path, monkeypatch):
    tmp_path.chmod(0o700)
    monkeypatch.delenv("POSTGRES_BIN", raising=False)
    data = tmp_path / "my data"
    monkeypatch.chdir(bundled_binaries()[0].parent)
    with LocalPostgres(data, fsync=False, binaries="bin") as first:
        sql(first.url, "CREATE TABLE kept AS SELECT version()")
        with pytest.raises(ConfigurationError, match="lock file"), LocalPostgres(data):
            pass
    with LocalPostgres(data, fsync=False) as second:
        assert sql(second.url, "SELECT version = version() FROM kept")
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_a_folder_with_other_files_is_refused_and_left_as_it_was(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    owner = tmp_path.owner()
    with pytest.raises(ConfigurationError, match="not empty"), LocalPostgres(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert tmp_path.owner() == owner


def test_ctrl_c_during_the_first_start_leaves_no_half_made_data(tmp_path, monkeypatch):
    def interrupted(*command, **options):
        (tmp_path / "data/PG_VERSION").write_text("15")
        raise KeyboardInterrupt

    monkeypatch.setattr(subprocess, "run", interrupted)
    with pytest.raises(KeyboardInterrupt), LocalPostgres(tmp_path / "data", binaries=tmp_path):
        pass
    assert not (tmp_path / "data").exists()


def test_missing_programs_are_named(tmp_path):
    with pytest.raises(ConfigurationError, match="initdb"), LocalPostgres(binaries=tmp_path):
        pass


@pytest.mark.parametrize("bundled", [False, True])
def test_the_server_and_its_folder_do_not_outlive_a_killed_parent(bundled, monkeypatch):
    if bundled:
        monkeypatch.setenv("POSTGRES_BIN", str(bundled_binaries()[0]))
    program = (
        "from flask_solidloop.testing import LocalPostgres\n"
        "with LocalPostgres(fsync=False) as server: print(server.url, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        folder = Path(sa.make_url(parent.stdout.readline().strip()).query["host"])
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert family
    deadline = time.monotonic() + 30
    while folder.exists() or any(map(is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
