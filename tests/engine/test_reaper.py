from unittest.mock import Mock

import pytest

from flask_solidloop.engine.maintenance import reaper
from flask_solidloop.store.queries import orphans
from flask_solidloop.testing import call, run_jobs, script, skip_time


@pytest.fixture
def loop(site):
    site.tools.tool(lambda: "ok", name="act")
    agent = site.agent(on_finished=lambda self: site.note("finished"))
    script(agent, call("act"), "Done.")
    return site.start(agent)


@pytest.mark.parametrize(
    ("steps_before", "what"), list(enumerate(["turn", "tool call", "turn", "hook"]))
)
@pytest.mark.parametrize(
    ("loss", "seconds"),
    [("DELETE FROM dramatiq.queue", 61), ("UPDATE dramatiq.queue SET state = 'consumed'", 16)],
    ids=["never arrived", "taken by a worker that died"],
)
def test_a_lost_job_is_rung_again(site, loop, steps_before, what, loss, seconds):
    for _ in range(steps_before):
        site.finish(site.claim())
    site.sql(loss)
    assert site.solidloop.reap() == []
    skip_time(seconds)
    assert site.solidloop.reap() == [f"loop {loop.id}: lost job of a {what}"]
    run_jobs()
    assert (loop.output, site.notes()) == ("Done.", ["finished"])


def test_a_backlog_does_not_multiply_jobs(site, loop):
    before = site.jobs()
    assert site.reap_later() == site.reap_later() == []
    assert site.jobs() == before


def test_a_running_loop_with_nothing_open_goes_on(site, loop):
    site.sql("UPDATE solid_loop.loops SET status = 'running', due_at = NULL, job_id = NULL")
    assert site.solidloop.reap() == [f"loop {loop.id}: loop with nothing under way"]
    run_jobs()
    assert loop.output == "Done."


def test_a_leftover_streaming_message_is_marked_failed(site, loop):
    site.sql(
        """INSERT INTO solid_loop.messages (loop_id, position, role, status, hidden)
           VALUES (:loop, 99, 'assistant', 'streaming', true)""",
        loop=loop.id,
    )
    assert site.solidloop.reap() == [f"loop {loop.id}: leftover streaming message"]
    assert site.all_messages(loop)[-1].status == "failed"


def test_two_reapers_that_find_one_lease_act_once(site, loop, monkeypatch):
    site.claim()
    skip_time(3600)
    find, others = orphans.find, []

    def find_and_let_the_other_act(*args):
        found = find(*args)
        monkeypatch.undo()
        others.extend(reaper.reap(site.runtime))
        site.claim()
        return found

    monkeypatch.setattr(orphans, "find", find_and_let_the_other_act)
    assert (site.solidloop.reap(), len(others)) == ([], 1)
    assert (loop._reclaims, loop._claim is not None) == (1, True)


def test_a_locked_loop_is_skipped(site, loop):
    site.claim()
    skip_time(3600)
    loop.update_state(held=True)
    assert site.solidloop.reap() == []
    site.commit()
    assert site.solidloop.reap() == [f"loop {loop.id}: expired turn"]


def test_workers_get_a_lease_to_come_back_after_a_restart(make_site):
    site = make_site(lease_seconds=86_400)
    site.start(site.agent())
    site.claim()
    site.sql("""INSERT INTO solid_loop.workers
                    (id, hostname, pid, queues, threads, held, alive_until)
                VALUES (gen_random_uuid(), 'web-1', 1, '{}', 1, '{}', now())""")
    skip_time(2 * 86_400)
    assert site.solidloop.reap() == []


@pytest.mark.parametrize("is_urgent", [False, True])
def test_after_anothers_pass_a_worker_makes_one_only_for_a_death(make_site, is_urgent):
    site = make_site(reap_interval=3600)
    site.solidloop.reap()
    heartbeat, stopped = Mock(worker_id=None), Mock()
    heartbeat.reap_now.wait.return_value = is_urgent
    stopped.is_set.side_effect = [False, False, True]
    before = site.sql("SELECT ran_at FROM solid_loop.last_reap")
    reaper.keep_reaping(site.runtime, site.executor.semaphore, heartbeat, stopped)
    assert (site.sql("SELECT ran_at FROM solid_loop.last_reap") != before) == is_urgent


def test_the_command_prints_what_it_repaired_and_the_run_is_stored(site, loop):
    site.claim()
    skip_time(3600)
    runner = site.app.test_cli_runner()
    outputs = [runner.invoke(args=["solidloop", "reap"]).output for _ in range(2)]
    assert outputs == [f"Repaired loop {loop.id}: expired turn.\n", "Nothing to repair.\n"]
    assert site.sql("SELECT ran_at > now() - interval '1 min' FROM solid_loop.last_reap") == [
        (True,)
    ]
