"""The keeper of a real worker: renewals, their ceiling, and timeouts."""

import sys
from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext
from flask_solidloop.engine.maintenance.heartbeat import Heartbeat
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.store.queries import leases
from flask_solidloop.testing import call, script
from tests.harness.model import Gate
from tests.harness.waiting import until

LEASE = 1.5


def test_healthy_steps_outlast_many_leases_with_the_pool_empty_and_a_row_locked(make_site, model):
    pool = {"pool_size": 2, "max_overflow": 0}
    site = make_site(lease_seconds=LEASE, reap_interval=None, SQLALCHEMY_ENGINE_OPTIONS=pool)
    observer = make_site(lease_seconds=LEASE)
    stream, other_stream, tool = Gate(), Gate(), Gate()
    observer.runtime.agents = site.runtime.agents
    site.tools.tool(lambda: tool.wait(), name="act")
    agent, loops = site.agent(provider=model.provider()), []
    site.worker()
    for reply, gate in (
        ([stream, "Done."], stream),
        (other_stream, other_stream),
        (call("act"), tool),
    ):
        model.says(reply)
        loops.append(observer.start(agent))
        gate.reached()
    model.says("Done.", "Done.")

    with site.runtime.engine.connect(), site.runtime.engine.connect():
        loops[1].send("An open request holds this loop's lock.")
        [(start,)] = observer.sql("SELECT clock_timestamp()")

        def has_outlasted():
            assert observer.solidloop.reap() == []
            [(renewed,)] = observer.sql("SELECT seen_at FROM solid_loop.workers")
            return (renewed - start).total_seconds() > 3 * LEASE

        until(has_outlasted)
        observer.commit()
    for gate in stream, other_stream, tool:
        gate.open()
    assert [loop.wait(30).output for loop in loops] == ["Done."] * 3
    assert (len(model.requests), loops[2].tool_calls[0].attempts) == (5, 1)


def test_a_lost_lease_cuts_the_stream_off(site, model):
    silence = Gate()
    model.says(silence, "Again.")
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    silence.reached()
    until(lambda: site.reap_later() or silence.hung_up.is_set())
    assert silence.hung_up.wait(30)
    assert loop.wait(30).output == "Again."


@pytest.mark.parametrize("stuck_in", ["the stream", "a middleware"])
def test_a_turn_past_max_duration_fails_and_its_thread_is_replaced(site, model, stuck_in):
    never = Gate()
    slow = site.agent("Slow", provider=model.provider(), max_duration=0.5)
    if stuck_in == "the stream":
        model.says(never)
    else:
        slow.configure_llm_middlewares = lambda self, stack: stack.use(lambda *_: never.wait())
    quick = site.agent()
    script(quick, "Hi.")
    site.worker(threads=1)
    loop = site.start(slow).wait(30)
    assert (loop.status, loop.reason) == ("failed", "max_duration")
    assert site.start(quick).wait(30).output == "Hi."
    never.open()


def test_a_leaked_lease_is_not_renewed_for_ever(make_site, monkeypatch):
    site = make_site(lease_seconds=LEASE, reap_interval=0.1)
    leak, commit = Gate(), TurnStep._commit

    def hang_once(*args):
        monkeypatch.undo()
        leak.wait()
        return commit(*args)

    monkeypatch.setattr(TurnStep, "_commit", hang_once)
    agent = site.agent(max_duration=property(lambda self: 600 if self.loop._reclaims else 1))
    script(agent, "Never committed.", "Hi.")
    worker = site.worker()
    loop = site.start(agent)
    assert loop.wait(30).output == "Hi."
    leak.open()
    until(lambda: not worker._executor.steps)
    assert [message.text for message in site.fresh(loop).messages] == ["Hello", "Hi."]


@pytest.mark.parametrize("stuck_in", ["Python", "SQL"])
def test_a_tool_past_its_timeout_gets_an_error_and_loses_its_connection(site, stuck_in):
    never, after = Gate(), []
    site.sql("INSERT INTO customer (id) VALUES (1)")

    @site.tools.tool(timeout=1)
    def hang(ctx: CallContext):
        site.db.session.execute(sa.text("UPDATE customer SET name = 'undone'"))
        try:
            never.wait() if stuck_in == "Python" else site.db.session.execute(
                sa.text("SELECT pg_sleep(600)")
            )
        finally:
            after.append(ctx.cancelled)
        site.commit()

    agent = site.agent()
    script(agent, call("hang"), "Sorry.")
    worker = site.worker(threads=1)
    loop = site.start(agent).wait(30)
    assert site.sql("SELECT name FROM customer FOR UPDATE") == [(None,)]
    never.open()
    until(lambda: not worker._executor.steps)
    [made] = site.fresh(loop).tool_calls
    assert (loop.output, made.attempts, after) == ("Sorry.", 1, [True])
    assert made.result.startswith("The call timed out after 1 s.")
    assert site.sql("SELECT name FROM customer") == [(None,)]


def test_a_side_thread_that_dies_is_started_again(site, monkeypatch, caplog):
    run = Heartbeat.run

    def die_once(*args):
        monkeypatch.undo()
        return run(*args) if caplog.records else sys.exit()

    monkeypatch.setattr(Heartbeat, "run", die_once)
    site.worker()
    until(lambda: site.sql("SELECT id FROM solid_loop.workers"))
    assert caplog.messages == ["The heartbeat has failed, and is started again"]


def test_a_lock_on_our_tables_costs_a_live_worker_no_step(make_site, model):
    site, gate = make_site(lease_seconds=LEASE, reap_interval=0.1), Gate()
    model.says([gate, "Hi."], "Asked twice.")
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    gate.reached()
    with site.runtime.engine.begin() as migration:
        migration.exec_driver_sql("LOCK solid_loop.loops")
        [(locked_at,)] = site.sql("SELECT clock_timestamp()")
        renewed = "SELECT 1 FROM solid_loop.workers WHERE seen_at > :then"
        until(lambda: site.sql(renewed, then=locked_at + timedelta(seconds=1.2 * LEASE)))
    gate.open()
    assert loop.wait(30).output == "Hi."


def test_a_timed_out_tool_that_keeps_trying_cannot_write(site):
    go, tried = Gate(), Gate()

    @site.tools.tool(timeout=0.1)
    def stubborn():
        go.wait()
        for _ in range(3):
            with suppress(Exception):
                site.db.session.execute(site.db.text("INSERT INTO note (text) VALUES ('late')"))
                site.db.session.commit()
        tried.open()
        tried.wait()

    script(agent := site.agent(), call("stubborn"), "Sorry.")
    site.worker()
    assert site.start(agent).wait(30).output == "Sorry."
    go.open()
    tried.reached()
    assert site.notes() == []


def test_a_worker_takes_no_work_while_it_cannot_renew_its_leases(site, monkeypatch):
    script(agent := site.agent(), "Hi.")
    worker = site.worker()
    monkeypatch.setattr(leases, "unlocked_workers", None)
    monkeypatch.setattr(leases, "hold_lock", None)
    until(lambda: not worker._executor.takes_work)
    loop = site.start(agent)
    monkeypatch.undo()
    assert loop.wait(30).output == "Hi."
