"""Deaths at chosen points, and what the database does to a step."""

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, Loop
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.draft import Draft
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die, said, sent

END_OTHERS = """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                WHERE datname = current_database() AND pid <> pg_backend_pid()"""


def test_death_after_the_claim(site):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.start(agent)
    site.claim()
    assert (site.jobs(), site.solidloop.reap()) == ([], [])
    assert site.reap_later() == [f"loop {loop.id}: expired turn"]
    run_jobs()
    assert (loop.output, loop.steps) == ("Hi.", 1)


def test_death_in_mid_stream_keeps_the_partial_text_out_of_every_prompt(site, model, monkeypatch):
    shown, write = Gate(), Draft.write
    monkeypatch.setattr(Draft, "write", lambda *args: (die if " thought" in args else write)(*args))
    model.says(["Half a", shown, " thought"], "Whole.")
    worker = site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    site.until(lambda: site.sql("SELECT text FROM solid_loop.live_text"))
    shown.open()
    site.until(lambda: not worker._executor.steps)
    site.until(lambda: site.reap_later() or loop.status == "completed")

    assert loop.wait(30).output == "Whole."
    assert [sent(request) for request in model.requests] == [[("user", "Hello")]] * 2
    draft = site.all_messages(loop)[1]
    assert (draft.status, draft.hidden, draft.text) == ("failed", True, "Half a")


def test_death_between_a_tools_effect_and_its_result(site):
    attempts = []

    @site.tools.tool(if_interrupted="retry")
    def charge(ctx: CallContext) -> str:
        attempts.append((ctx.attempt, ctx.idempotency_key))
        site.note("charged")
        site.db.session.flush()
        return die() if ctx.attempt == 1 else "ok"

    agent = site.agent()
    script(agent, call("charge"), "Done.")
    loop = site.start(agent)
    site.run_until_death()
    assert site.reap_later() == [f"loop {loop.id}: expired tool call"]
    run_jobs()
    key = str(loop.tool_calls[0].idempotency_key)
    assert (attempts, site.notes()) == ([(1, key), (2, key)], ["charged"])
    assert [role for role, _ in said(loop)] == ["user", "assistant", "tool", "assistant"]


def test_one_of_two_parallel_tools_dying_leaves_the_other_alone(site):
    site.tools.tool(lambda n: site.note(str(n)), name="act", if_interrupted="retry")
    agent = site.agent(sequential_tool_calls=False)
    script(agent, [call("act", n=0), call("act", n=1)], "Done.")
    loop = site.start(agent)
    site.finish(site.claim())
    dead = site.claim()
    skip_time(3600)
    healthy = site.claim()
    assert site.solidloop.reap() == [f"loop {loop.id}: expired tool call"]
    site.finish(healthy)
    run_jobs()
    attempts = {made.id: made.attempts for made in loop.tool_calls}
    assert attempts == {dead.row.id: 2, healthy.row.id: 1}
    assert (loop.output, site.notes()) == ("Done.", ["0", "1"])


@pytest.mark.parametrize("steps_before", [0, 1], ids=["turn", "tool"])
@pytest.mark.parametrize("is_reclaimed", [True, False])
def test_the_token_is_the_fence_and_not_the_time(site, steps_before, is_reclaimed):
    site.tools.tool(lambda: site.note("once"), name="act", if_interrupted="retry")
    agent = site.agent()
    script(agent, *[lambda body: "Done." if len(body["messages"]) > 1 else call("act")] * 3)
    loop = site.start(agent)
    for _ in range(steps_before):
        site.finish(site.claim())
    late = site.claim()
    skip_time(3600)
    if is_reclaimed:
        site.solidloop.reap()
        successor = site.claim()
    site.finish(late)
    assert len(loop.messages) == 1 + steps_before + (not is_reclaimed)
    if is_reclaimed:
        site.finish(successor)
    run_jobs()
    assert (loop.output, loop.steps, site.notes()) == ("Done.", 2, ["once"])


def test_a_reply_in_hand_is_committed_when_the_database_is_back(site):
    agent = site.agent()
    model = script(agent, lambda body: site.sql(END_OTHERS) and "Kept.")
    loop = site.start(agent)
    with site.runtime.engine.connect(), site.runtime.engine.connect():
        pass  # The pool has connections to lose.
    run_jobs()
    site.runtime.engine.dispose()
    assert (loop.output, len(model.requests)) == ("Kept.", 1)


@pytest.mark.parametrize("writes", [True, False])
def test_a_result_is_lost_with_the_tools_writes_and_only_then(site, monkeypatch, writes):
    site.tools.tool(lambda: writes and site.note("once"), name="act", if_interrupted="retry")
    outages, record = [END_OTHERS], ToolStep.record

    def lose_the_commit(*args, **options):
        if outages:
            site.sql(outages.pop())
        record(*args, **options)

    monkeypatch.setattr(ToolStep, "record", lose_the_commit)
    agent = site.agent()
    script(agent, call("act"), "Done.")
    loop = site.run(agent)
    site.runtime.engine.dispose()
    skip_time(1)
    run_jobs()
    assert (loop.output, loop.tool_calls[0].attempts) == ("Done.", 1 + writes)
    assert site.notes() == ["once"] * writes


def test_a_tool_that_loses_a_deadlock_runs_again(site):
    site.sql("INSERT INTO customer (id) VALUES (1), (2)")
    lock = "SELECT FROM customer WHERE id = {} FOR UPDATE".format
    has_first, may_go_on = Gate(), Gate()

    @site.tools.tool(if_interrupted="retry")
    def transfer() -> str:
        site.note("once")
        site.db.session.execute(sa.text(lock(1)))
        has_first.open()
        may_go_on.wait()
        site.db.session.execute(sa.text(lock(2)))
        return "ok"

    agent = site.agent()
    script(agent, call("transfer"), "Done.")
    site.worker()
    with site.runtime.engine.begin() as rival:
        rival.exec_driver_sql("SET LOCAL deadlock_timeout = '1h'")
        rival.exec_driver_sql(lock(2))
        loop = site.start(agent)
        has_first.wait()
        waiting = site.meanwhile(rival.exec_driver_sql, lock(1))
        site.until_blocked()
        may_go_on.open()
        waiting.result()
    [made] = loop.wait(30).tool_calls
    assert (made.result, made.attempts, site.notes()) == ("ok", 2, ["once"])
    assert "deadlock" in made.error


def test_a_renamed_agent_is_left_to_others_and_then_fails(site):
    agent = site.agent("Old")
    script(agent, "Hi.")
    loop = site.start(agent)
    del site.runtime.agents["Old"]
    for _ in range(2):
        run_jobs()
        assert loop.status == "queued"
        skip_time(200)
    run_jobs()
    assert (loop.status, loop.reason) == ("failed", "unknown_agent")
    assert "name = 'Old'" in loop.error

    site.solidloop.agent(type("New", (agent,), {"name": "Old"}))
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Hi."


def test_a_stale_job_does_not_wake_a_stopped_loop(site):
    loop = site.start(site.agent())
    [job] = site.jobs()
    site.elsewhere(loop.id, Loop.stop)
    assert (site.claim(job), site.fresh(loop).status) == (None, "stopped")
