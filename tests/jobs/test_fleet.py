"""Real workers on default settings, with a bad neighbour or a bad link to the database."""

import json
import time

import psycopg
import pytest
import sqlalchemy as sa

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call
from tests.harness.model import Gate
from tests.harness.processes import Workers
from tests.harness.proxy import Proxy
from tests.harness.site import Site
from tests.harness.waiting import until

pytestmark = pytest.mark.slow


def call_as_asked(body):
    """The first message names a tool and its arguments."""
    if len(body["messages"]) > 1:
        return "Done."
    name, arguments = json.loads(body["messages"][0]["content"])
    return call(name, **arguments)


def ask(site, name, **arguments):
    return site.start(site.agent(), json.dumps([name, arguments]))


def test_a_killed_workers_steps_and_jobs_do_not_wait_for_their_lease(site, model, fleet):
    workers = fleet(lease_seconds=600, reap_interval=600)
    victim, gate = workers.ready(), Gate()
    model.says(gate, "Done.", "Done.")
    running = site.start(site.agent())
    gate.reached()
    taken = site.agent().start("Hello")
    taking = (
        "UPDATE dramatiq.queue SET state = 'consumed', worker_id = w.id FROM solid_loop.workers w"
    )
    site.commit(site.db.session.execute(sa.text(taking)))
    workers.ready()
    victim.kill()
    assert running.wait(30).output == taken.wait(30).output == "Done."


@pytest.mark.timeout(300)
@pytest.mark.parametrize("processes", [1, 2])
def test_a_tool_that_exits_costs_no_other_loop(site, model, fleet, processes):
    model.rule, texts = call_as_asked, [f"{number:02}" for number in range(30)]
    innocent = [ask(site, "write_slowly", text=text, seconds=1) for text in texts[:8]]
    guilty = ask(site, "exit_now")
    innocent += [ask(site, "write_slowly", text=text, seconds=1) for text in texts[8:]]
    fleet().start(f"--processes={processes}")
    assert {loop.wait(280).output for loop in [*innocent, guilty]} == {"Done."}
    assert site.notes() == texts
    assert "crashed its worker" in guilty.tool_calls[0].result


def test_a_worker_whose_connections_fall_silent_goes_back_to_work(site, model, fleet):
    proxy = site.enter_context(Proxy(site.url))
    worker, model.rule = fleet(proxy.url).ready(), call_as_asked
    caught = [ask(site, "write_slowly", text=text, seconds=2) for text in "abc"]
    site.until(lambda: all(loop.tool_calls for loop in caught))
    proxy.swallow()
    time.sleep(8)
    proxy.let_new_through()
    after = ask(site, "pid")
    assert {loop.wait(90).output for loop in [after, *caught]} == {"Done."}
    assert (after.tool_calls[0].result, site.notes()) == (str(worker.pid), ["a", "b", "c"])


def test_a_viewer_whose_connections_fall_silent_reads_on(site, model):
    gate = Gate()
    model.says(["One ", gate, "two"])
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    loop_id = loop.id
    with Proxy(site.url) as proxy, Site(proxy.url) as web:
        for older_than_the_watchdog in [web.runtime.engine.connect() for _ in range(4)]:
            older_than_the_watchdog.close()
        updates = web.db.session.get(type(loop), loop_id).stream(include="text")
        assert next(updates).data["text"] == "One "
        until(lambda: site.sql("SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN solid%'"))
        proxy.swallow()
        proxy.let_new_through()
        gate.open()
        assert [update.data["text"] for update in updates] == ["two", "One two"]


@pytest.mark.parametrize("outage", ["a restart", "a second without one worker's connections"])
def test_a_short_outage_costs_a_live_worker_no_step(model, tmp_path, outage):
    gate = Gate()
    model.says([gate, "Done."])
    with LocalPostgres(fsync=False) as postgres:
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        with Site(postgres.url) as site:
            site.sql("CREATE ROLE first LOGIN SUPERUSER")
            first_url, config = (
                postgres.url.replace("postgres@", "first@"),
                {"MODEL_URL": model.url},
            )
            site.enter_context(Workers("tests.jobs.app", first_url, tmp_path, **config)).ready()
            loop = site.start(site.agent())
            gate.reached()
            site.enter_context(Workers("tests.jobs.app", postgres.url, tmp_path, **config)).ready()
            if outage == "a restart":
                postgres.crash()
                postgres.start()
                site.runtime.engine.dispose()
            else:
                site.sql("ALTER ROLE first NOLOGIN")
                site.sql(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'first'"
                )
                time.sleep(1)
                site.sql("ALTER ROLE first LOGIN")
            time.sleep(5)  # Time enough to be taken for dead.
            gate.open()
            assert (loop.wait(30).output, len(model.requests)) == ("Done.", 1)


@pytest.mark.parametrize("state", ["down", "full"])
def test_a_worker_waits_for_a_server_that_cannot_take_it_yet(tmp_path, state):
    with LocalPostgres(fsync=False, settings={"max_connections": 12}) as postgres:
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        others = [psycopg.connect(postgres.url.replace("+psycopg", "")) for _ in range(12)]
        if state == "down":
            postgres.crash()
        with Workers(
            "tests.jobs.app", postgres.url, tmp_path, MODEL_URL="http://m.test"
        ) as workers:
            worker = workers.start()
            until(lambda: "database is in trouble" in workers.log.read_text(), 60)
            for connection in others:
                connection.close()
            postgres.start()
            until(lambda: f"Worker {worker.pid} is ready" in workers.log.read_text())


def test_a_worker_with_a_wrong_database_name_does_not_wait(site, fleet):
    workers = fleet(sa.make_url(site.url).set(database="typo").render_as_string(False))
    assert workers.start().wait(60) == 1
    assert "SQLALCHEMY_DATABASE_URI" in workers.log.read_text()


def test_a_tool_that_holds_the_gil_ends_in_a_new_process(site, model, fleet):
    model.rule, workers = call_as_asked, fleet()
    workers.start("--processes=1")
    loop = ask(site, "hold_the_gil")
    assert (loop.wait(90).output, loop.tool_calls[0].is_error) == ("Done.", True)
    assert "in hold_the_gil" in workers.log.read_text()


def test_threads_that_hang_for_good_end_in_a_new_process(site, model, fleet):
    model.rule, workers = call_as_asked, fleet()
    worker = workers.ready("--threads=2")
    assert {ask(site, "hang").wait(30).output for _ in range(2)} == {"Done."}
    until(lambda: workers.log.read_text().count(f"Worker {worker.pid} is ready") == 2, 60)
    assert ask(site, "pid").wait(30).output == "Done."
