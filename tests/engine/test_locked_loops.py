"""A loop that the host keeps locked, in a transaction left open, holds up only itself."""

import threading

import pytest

from flask_solidloop import Loop
from flask_solidloop.testing import call, script
from tests.harness.model import Gate
from tests.harness.waiting import until


@pytest.fixture
def lock(site):
    """Sends to these loops in another request, which commits when its gate is opened."""
    gates = []

    def hold(*loop_ids):
        gates.append(gate := Gate())
        site.meanwhile(
            lambda: [[site.db.session.get(Loop, n).send("And?") for n in loop_ids], gate.wait()]
        )
        gate.reached()
        return gate

    yield hold
    for gate in gates:
        gate.open()


@pytest.mark.parametrize("writes", [True, False])
def test_calls_that_wait_to_commit_leave_the_pool_and_the_threads_to_others(site, lock, writes):
    running, go = threading.Semaphore(0), Gate()

    @site.tools.tool
    def work():
        site.note("once") if writes else site.db.session.get(site.Note, 1)
        running.release()
        go.wait()

    busy, other = site.agent(sequential_tool_calls=False), site.agent("Other")
    script(busy, [call("work") for _ in range(30)], "Done.")
    script(other, "Hi.")
    site.worker(threads=13)
    loop = site.start(busy)
    loop_id = loop.id
    site.commit()
    assert all(running.acquire(timeout=30) for _ in range(13))
    request = lock(loop_id)
    go.open()

    assert site.start(other).wait(30).output == "Hi."
    site.commit()
    until(lambda: site.runtime.engine.pool.checkedout() == 1)  # The open request's own.
    assert site.solidloop.reap() == []
    request.open()
    assert loop.wait(60).output == "Done."
    assert {made.attempts for made in loop.tool_calls} == {1}
    assert site.notes() == ["once"] * 30 * writes


def test_the_jobs_of_many_locked_loops_wait_in_the_queue(site, lock):
    script(agent := site.agent(), *["Hi."] * 41)
    loops = [site.start(agent) for _ in range(40)]
    request = lock(*(loop.id for loop in loops))
    site.worker(threads=2)
    assert site.start(agent).wait(30).output == "Hi."
    request.open()
    assert {loop.wait(30).output for loop in loops} == {"Hi."}


def test_a_deadlock_with_a_waiting_call_is_still_found(site):
    customer_id, written, locked = site.add(site.Customer()).id, Gate(), Gate()

    def rename(name):
        site.db.session.get(site.Customer, customer_id).name = name
        site.db.session.flush()

    site.tools.tool(lambda: [rename("tool"), written.wait()], name="act", if_interrupted="retry")
    script(agent := site.agent(), call("act"), "Done.")
    site.worker()
    loop_id = site.start(agent).id
    written.reached()
    request = site.meanwhile(
        lambda: [site.db.session.get(Loop, loop_id).send("And?"), locked.wait(), rename("request")]
    )
    locked.reached()
    locked.open()
    site.until_blocked()
    written.open()
    request.exception(30)  # PostgreSQL ends one of the two.
    assert site.db.session.get(Loop, loop_id).wait(60).output == "Done."


@pytest.mark.parametrize("timeout", ["lock_timeout", "statement_timeout"])
def test_a_finished_call_outlasts_the_hosts_timeouts_and_a_shutdown(make_site, timeout):
    options = {"connect_args": {"options": f"-c {timeout}=500"}}
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=options, shutdown_seconds=60)
    written, locked = Gate(), Gate()
    site.tools.tool(lambda: [site.note("once"), written.wait()], name="pay")
    script(agent := site.agent(), call("pay"))
    worker, loop = site.worker(), site.start(agent)
    loop_id = loop.id
    written.reached()
    site.meanwhile(lambda: [site.db.session.get(Loop, loop_id).send("And?"), locked.wait()])
    locked.reached()
    written.open()
    until(lambda: worker._stuck)
    stopping = site.meanwhile(worker.stop)
    waited = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
                AND wait_event_type = 'Lock' AND query_start < now() - interval '3 s'"""
    until(lambda: site.sql(waited))
    assert not stopping.done()
    locked.open()
    stopping.result(30)
    assert (site.fresh(loop).tool_calls[0].status, site.notes()) == ("completed", ["once"])
