"""`flask solidloop doctor`: each fault is made for real, found, and given its fix."""

import json
import socket
import sys
from datetime import timedelta
from uuid import uuid4

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Budget, HttpServer, Provider, SolidLoop
from flask_solidloop.cli.checks import CHECKS, database, finding
from flask_solidloop.store import migrations
from flask_solidloop.store.queries import leases
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.testing import skip_time
from tests.harness.waiting import until
from tests.operations.pgbouncer import UNPREPARED, pgbouncer


@pytest.fixture
def impatient(monkeypatch):
    """For a notice that will not come."""
    monkeypatch.setattr(database, "LISTEN_SECONDS", 0.2)


def invoke(app, *words):
    runner = app.test_cli_runner(env={"PGCONNECT_TIMEOUT": None})
    with app.app_context():
        return runner.invoke(args=["solidloop", "doctor", *words], catch_exceptions=False)


def doctor(app, *checks):
    """The findings of the last of these checks, or of all, as lines."""
    result = invoke(app, "--json", *checks)
    report = json.loads(result.stdout)
    statuses = [each["status"] for each in report["findings"]]
    assert result.exit_code == (not report["ok"]) == ("fault" in statuses)
    for each in report["findings"]:
        assert bool(each["fix"]) == (each["status"] in ("warning", "fault"))
    shown = [each for each in report["findings"] if not checks or each["check"] == checks[-1]]
    return [f"{each['status']}: {each['message']} {each['fix'] or ''}".strip() for each in shown]


def assert_finds(app, check, status, *words):
    found = doctor(app, check)[0]
    assert found.startswith(status), found
    assert all(word in found for word in words), found


def bare_app(url):
    app = Flask(__name__)
    app.config.update(
        SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS={"poolclass": sa.NullPool}
    )
    SQLAlchemy(app), SolidLoop(app)
    return app


def enlist(site, threads=16, queues=tuple(Queue), seconds=86_400):
    """The row of a worker that does nothing."""
    about = {"id": uuid4(), "hostname": "a", "pid": 1, "queues": list(queues), "threads": threads}
    with site.runtime.engine.begin() as connection:
        leases.renew(connection, about, [], seconds)


def test_a_sound_site_passes_every_check(make_site):
    site = make_site(reap_interval=0.1)
    site.solidloop.admin_auth(lambda request: "me")
    site.agent(), site.worker(threads=16)
    until(lambda: site.sql("SELECT 1 FROM solid_loop.workers WHERE reaped_at IS NOT NULL"))
    result = invoke(site.app)
    lines = [line.split() for line in result.stdout.splitlines()]
    assert (result.exit_code, {line[0] for line in lines}) == (0, {"ok"}), result.stdout
    assert {line[1] for line in lines} == set(CHECKS)
    assert "1 worker, with 16 threads." in result.stdout


def test_a_fault_is_printed_with_its_fix(site):
    result = invoke(site.app, "Workers")
    assert result.exit_code == 1
    assert [" ".join(line.split()) for line in result.stdout.splitlines()[2:]] == [
        "fault workers No worker is running.",
        "Fix: Start `flask solidloop worker`.",
    ]
    assert invoke(site.app, "wrokers").exit_code == 2


def test_a_database_that_never_answers_is_given_up_and_the_rest_is_checked(monkeypatch):
    monkeypatch.setattr(sys.modules["flask_solidloop.cli.doctor"], "TIMEOUT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        found = doctor(bare_app(f"postgresql+psycopg://me:hunter2@127.0.0.1:{port}/shop"))
    assert [line.partition(":")[0] for line in found] == [
        "fault",
        *["skipped"] * 11,
        *["warning"] * 2,
    ]
    assert ("SQLALCHEMY_DATABASE_URI" in found[0], "hunter2" in str(found)) == (True, False)


def test_a_database_that_is_unfit(site, monkeypatch):
    name = site.runtime.engine.url.database
    with finding.side_connection(site.runtime) as admin:
        admin.exec_driver_sql(
            f"CREATE DATABASE {name}_latin TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"
        )
        try:
            latin = bare_app(site.runtime.engine.url.set(database=f"{name}_latin"))
            assert_finds(latin, "database", "fault", "LATIN1", "UTF8")
        finally:
            admin.exec_driver_sql(f"DROP DATABASE {name}_latin WITH (FORCE)")
        admin.exec_driver_sql(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert_finds(bare_app(site.url), "database", "fault", "read-only", "primary")
    monkeypatch.setattr(database.health, "OLDEST_VERSION", 99)
    assert_finds(site.app, "database", "fault", "Use 99 or later")


def test_tables_that_are_newer_older_damaged_or_missing(make_site):
    site = make_site()

    def stamp(revision):
        site.sql(f"UPDATE solid_loop.{migrations.VERSION_TABLE} SET version_num = '{revision}'")

    stamp("9999")
    assert_finds(site.app, "schema", "ok", "newer")
    site.start(site.agent()), site.start(site.agent())
    with finding.side_connection(site.runtime) as outside, pytest.raises(sa.exc.IntegrityError):
        outside.exec_driver_sql("CREATE UNIQUE INDEX CONCURRENTLY half ON solid_loop.loops (agent)")
    assert_finds(site.app, "schema", "warning", "solid_loop.half")
    site.sql("DROP SCHEMA dramatiq CASCADE")
    assert_finds(site.app, "schema", "fault", "dramatiq.queue")
    stamp("0000")
    assert_finds(site.app, "schema", "fault", "at revision 0000", "flask solidloop upgrade")
    site.sql("DROP SCHEMA solid_loop CASCADE")
    assert_finds(site.app, "schema", "fault", "missing", "flask solidloop upgrade")
    assert doctor(site.app, "workers") == ["skipped: It needs the schema."]


def test_a_locked_table_does_not_hang_it(site, monkeypatch):
    monkeypatch.setattr(finding, "TIMEOUT_SECONDS", 0.5)
    site.db.session.execute(sa.text("LOCK solid_loop.workers"))
    assert_finds(site.app, "workers", "fault", "pg_stat_activity")


def test_pgbouncer_with_nothing_set_for_it(bouncer, make_site, impatient):
    app = make_site(SQLALCHEMY_DATABASE_URI=bouncer).app
    assert not [line for line in doctor(app) if "_pg3_" in line]  # It does not trip over them.
    assert_finds(app, "pooler", "fault", '"prepare_threshold": None')
    assert_finds(app, "listen", "warning", "poll", "SOLIDLOOP_DIRECT_DATABASE_URI")


def test_pgbouncer_once_both_fixes_are_made(bouncer, make_site, solidloop_database):
    site = make_site(
        SQLALCHEMY_DATABASE_URI=bouncer,
        SQLALCHEMY_ENGINE_OPTIONS=UNPREPARED,
        direct_database_uri=solidloop_database,
    )
    assert_finds(site.app, "pooler", "ok", "behind one")
    assert_finds(site.app, "listen", "ok")


def test_pgbouncer_in_session_mode_needs_neither(solidloop_database):
    with pgbouncer(solidloop_database, "session") as url:
        assert_finds(bare_app(url), "pooler", "ok", "keeps prepared statements apart")
        assert_finds(bare_app(url), "listen", "ok")


def test_a_direct_uri_that_leads_elsewhere(make_site, solidloop_database, impatient):
    for name, words in ("template1", "does not arrive"), ("nowhere", "does not connect"):
        site = make_site(direct_database_uri=sa.make_url(solidloop_database).set(database=name))
        assert_finds(site.app, "listen", "fault", words)


def test_a_pool_that_is_too_small_or_too_large(site):
    enlist(site, threads=500, queues=[Queue.LLM])
    assert_finds(site.app, "pool", "ok", "Up to 15")
    assert_finds(bare_app(site.url), "pool", "warning", "504 connections", "max_connections")
    enlist(site, threads=40)
    assert_finds(site.app, "pool", "warning", "40 threads", "15 connections", "pool_size")


def test_a_worker_has_as_many_connections_of_its_own_as_the_doctor_counts(make_site, model):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"pool_size": 1, "max_overflow": 0})
    model.says("Done.")
    site.worker()
    site.start(site.agent(provider=model.provider())).wait(30)
    count = "SELECT numbackends FROM pg_stat_database WHERE datname = current_database()"
    until(lambda: site.sql(count) == [(1 + database.CONNECTIONS_OUTSIDE_POOL,)], 10)


def test_each_queue_needs_a_live_worker(site):
    enlist(site, seconds=-1), enlist(site, queues=[])
    assert_finds(site.app, "workers", "fault", "No worker is running")
    enlist(site, queues=[Queue.LLM])
    assert_finds(site.app, "workers", "fault", "--queues tool")
    enlist(site, queues=[Queue.TOOL])
    assert_finds(site.app, "workers", "ok", "2 workers, with 32 threads")


def test_a_reaper_that_does_not_run(site, make_site):
    assert_finds(site.app, "reaper", "fault", "never", "flask solidloop worker")
    enlist(site)
    assert_finds(site.app, "reaper", "ok", "only just started")
    site.solidloop.reap()
    skip_time(120)
    assert_finds(site.app, "reaper", "fault", "s ago", "log")
    by_command = make_site(reap_interval=None)
    assert_finds(by_command.app, "reaper", "ok")
    skip_time(300)
    assert_finds(by_command.app, "reaper", "fault", "flask solidloop reap")


def test_a_backlog_goes_by_its_oldest_job_that_is_due(site):
    site.start(site.agent()), site.start(site.agent(), at=timedelta(days=1))
    assert_finds(site.app, "backlog", "ok", "llm: 1 job due")
    skip_time(100)
    assert_finds(site.app, "backlog", "warning", "llm: 1 job due", "--threads")
    skip_time(1000)
    assert_finds(site.app, "backlog", "fault", "llm: 1 job due")
    assert doctor(site.app, "backlog")[1] == "ok: tool: 0 jobs due."


def test_live_loops_of_an_agent_that_is_gone(site):
    site.start(site.agent("Renamed"))
    site.commit(site.start(site.agent("Retired")).stop())
    [found] = doctor(bare_app(site.url), "loops")
    assert found.startswith("warning: This app has no agent 'Renamed', which has 1 live loop.")


def test_an_admin_with_no_guard(make_site):
    assert_finds(make_site().app, "admin", "warning", "refuses everyone", "@solidloop.admin_auth")
    assert_finds(make_site(admin_prefix=None).app, "admin", "ok", "off")


def test_each_agent_is_examined_by_itself(site, monkeypatch):
    for name in "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL":
        monkeypatch.delenv(name, raising=False)
    cases = [
        ("ok: A0: test.", {}),
        ("provider must be a Provider", {"provider": None}),
        ("set ANTHROPIC_API_KEY", {"fallbacks": [Provider("claude", dialect="anthropic")]}),
        ("price=Price(", {"budget": Budget(cost=1)}),
        ("two entries named 'shop'", {"mcps": [site.tools, HttpServer("shop", "http://a.test")]}),
        ("max_steps must be a number", {"max_steps": property(lambda self: "ten")}),
        ("KeyError('PROMPT')", {"system_prompt": property(lambda self: {}["PROMPT"])}),
        ("want of a loop: provider.", {"provider": property(lambda self: self.subject.provider)}),
    ]
    for number, (_, settings) in enumerate(cases):
        site.agent(f"A{number}", **settings)
    found = doctor(site.app, "agents")
    assert [line.startswith("fault") for line in found] == [False, *[True] * 6, False]
    for (words, _), line in zip(cases, found, strict=True):
        assert words in line


def test_a_transaction_that_keeps_a_loop_locked_is_named(make_site):
    site = make_site(lease_seconds=0.01)
    loop = site.start(site.agent())
    assert_finds(site.app, "locks", "ok")
    loop.send("And?")
    pid = site.db.session.scalar(sa.func.pg_backend_pid())
    until(lambda: doctor(site.app, "locks")[0].startswith("warning"))
    assert_finds(site.app, "locks", "warning", f"process {pid} ", "idle in transaction")
