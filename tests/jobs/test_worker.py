"""`flask solidloop worker`, as real processes that get real signals."""

import os
import signal

import psutil
import pytest
import sqlalchemy as sa

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call
from tests.harness.model import Gate
from tests.harness.processes import Workers
from tests.harness.waiting import until

QUICK = {"lease_seconds": 1.5, "reap_interval": 0.2}


def waiting_tool(site, model, tmp_path):
    """Starts a loop whose tool then waits for the file that this returns."""
    model.says(call("wait_for", path=str(tmp_path / "go")))
    loop = site.start(site.agent())
    until((tmp_path / "go.waiting").exists)
    return loop, tmp_path / "go"


def test_another_worker_continues_after_a_kill(site, model, fleet, tmp_path):
    workers = fleet(**QUICK)
    victim = workers.ready()
    loop, _ = waiting_tool(site, model, tmp_path)
    model.says("Done.")
    survivor = workers.start()
    victim.kill()
    assert loop.wait(60).output == "Done."
    assert (loop.tool_calls[0].result, site.notes()) == (str(survivor.pid), ["once"])
    assert site.sql(
        "SELECT pid FROM solid_loop.workers WHERE reaped_at IS NOT NULL AND alive_until > now()"
    ) == [(survivor.pid,)]


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_kill_or_a_deploy_does_not_send_a_mail_again(site, model, fleet, tmp_path, ending):
    workers, outbox = fleet(shutdown_seconds=0.2, **QUICK), tmp_path / "outbox"
    victim = workers.start()
    model.says(call("mail_and_work", outbox=str(outbox)), "I will check.")
    loop = site.start(site.agent())
    until(lambda: outbox.exists() and outbox.read_text(), 60)
    getattr(victim, ending)()
    workers.start()
    assert (loop.wait(60).output, outbox.read_text()) == ("I will check.", "mail\n")
    assert "may or may not" in loop.tool_calls[0].result


def test_sigterm_lets_work_finish_and_takes_nothing_new(site, model, fleet, tmp_path):
    workers = fleet()
    worker = workers.ready()
    loop, go = waiting_tool(site, model, tmp_path)
    worker.terminate()
    until(lambda: "shutting down" in workers.log.read_text())
    go.touch()
    assert worker.wait(30) == 0
    assert (site.fresh(loop).tool_calls[0].result, len(model.requests)) == (str(worker.pid), 1)
    assert (len(site.jobs()), site.sql("SELECT pid FROM solid_loop.workers")) == (1, [])


@pytest.mark.parametrize("is_hurried", [False, True], ids=["time is up", "a second signal"])
def test_the_rest_is_handed_back_and_that_is_no_reclaim(site, model, fleet, tmp_path, is_hurried):
    workers, silence = fleet(shutdown_seconds=600 if is_hurried else 0.2), Gate()
    worker = workers.ready()
    in_tool, _ = waiting_tool(site, model, tmp_path)
    model.says(silence, "Done.", "Done.")
    in_turn = site.start(site.agent())
    silence.reached()
    worker.terminate()
    if is_hurried:
        until(lambda: "shutting down" in workers.log.read_text())
        worker.send_signal(signal.SIGINT)
    assert worker.wait(30) == 0
    assert len(site.jobs()) == 2
    assert site.fresh(in_turn)._reclaims == in_tool.tool_calls[0]._reclaims == 0
    workers.start()
    assert in_tool.wait(60).output == in_turn.wait(60).output == "Done."
    assert site.notes() == ["once"]


def test_a_supervisor_restarts_its_child_and_takes_it_along_when_it_ends(site, model, fleet):
    supervisor = fleet().start("--processes", "1")
    model.says(call("pid"), "Done.", "Still here.")
    os.kill(int(site.start(site.agent()).wait(60).tool_calls[0].result), signal.SIGKILL)
    assert site.start(site.agent()).wait(30).output == "Still here."
    children = psutil.Process(supervisor.pid).children()
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    assert not any(child.is_running() for child in children)


def test_children_leave_when_their_supervisor_is_killed(site, fleet):
    supervisor = fleet().start("--processes=2")
    until(lambda: len(site.sql("SELECT pid FROM solid_loop.workers")) == 2, 60)
    supervisor.kill()
    until(lambda: not site.sql("SELECT pid FROM solid_loop.workers"))


def test_each_queue_can_have_its_own_workers_beside_the_hosts_broker(site, model, fleet):
    workers = fleet(OWN_BROKER=True)
    model.says([call("pid"), call("own_broker_is_untouched")], "Done.")
    loop = site.start(site.agent())
    workers.start("--queues", "solidloop_llm")
    site.until(lambda: len(site.jobs()) == 2)
    for_tools = workers.start("--queues", " Tool,")
    assert [made.result for made in loop.wait(60).tool_calls] == [str(for_tools.pid), "true"]


def test_an_approval_outlives_a_restart_of_everything(site, model, fleet):
    workers = fleet()
    worker = workers.start()
    model.says(call("refund"), "Done.")
    [made] = site.start(site.agent()).wait(60).pending_approvals
    worker.kill()
    site.commit(made.approve())
    workers.start()
    assert (made.loop.wait(60).output, made.result) == ("Done.", "Refunded.")


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--queues", "tols"], "Did you mean 'tool'"), (["--threads", "0"], "not in the range")],
)
def test_a_bad_option_is_refused(site, options, words):
    result = site.app.test_cli_runner().invoke(args=["solidloop", "worker", *options])
    assert (result.exit_code, words in result.output) == (2, True)


def test_sigterm_ends_a_worker_whose_database_is_down(tmp_path):
    with LocalPostgres(fsync=False) as postgres:
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        config = {"MODEL_URL": "http://model.test/v1", "shutdown_seconds": 0}
        with Workers("tests.jobs.app", postgres.url, tmp_path, **config) as workers:
            worker = workers.ready()
            postgres.stop()
            # One line is the listener's, and the other a consumer's.
            until(lambda: workers.log.read_text().count("database is in trouble") >= 2, 60)
            worker.terminate()
            assert worker.wait(20) == 0
