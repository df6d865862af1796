"""Pause, resume, stop, freeze and state."""

import copy
from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, InvalidTransition, Loop
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import said, sent


@pytest.mark.parametrize("control", [Loop.pause, Loop.stop])
@pytest.mark.parametrize("before", [[], ["So far"]], ids=["no headers", "mid-stream"])
def test_a_silent_stream_is_cut_off(site, model, control, before):
    silence = Gate()
    model.says([*before, silence], "Fresh.")
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    silence.reached()
    site.commit(control(loop))
    assert silence.hung_up.wait(30)

    site.until(lambda: any(event.kind == "model" for event in loop.events))
    draft = site.all_messages(loop)[1]
    assert (draft.status, draft.hidden, draft.text) == ("failed", True, "".join(before))
    site.commit(loop.resume() if control is Loop.pause else loop.send("Again"))
    assert loop.wait(30).output == "Fresh."
    assert "So far" not in str(model.requests[1])


@pytest.mark.parametrize("control", [Loop.pause, Loop.stop])
def test_a_turn_that_commits_late_changes_nothing_but_the_bill(site, control):
    agent = site.agent()
    script(agent, lambda body: site.elsewhere(loop_id, control) or ["Late.", call("act")])
    loop = site.start(agent)
    loop_id = loop.id
    run_jobs()
    assert not loop.status.is_live
    assert (said(loop), loop.tool_calls, site.jobs()) == ([("user", "Hello")], [], [])
    assert loop.tokens_total == site.all_messages(loop)[1].tokens_total > 0


def test_a_tool_that_commits_after_a_stop_has_its_writes_undone(site):
    @site.tools.tool
    def act(ctx: CallContext) -> str:
        site.note("undone")
        site.elsewhere(ctx.loop.id, Loop.stop)
        return "late"

    agent = site.agent()
    script(agent, [call("act"), call("act")])
    loop = site.run(agent)
    assert (loop.status, site.notes()) == ("stopped", [])
    running, waiting = loop.tool_calls
    assert running.status == waiting.status == "cancelled"
    assert "may or may not have taken effect" in running.result
    assert "did not run" in waiting.result


def test_a_stop_tells_a_running_tool(site):
    started = Gate()

    @site.tools.tool
    def act(ctx: CallContext):
        started.open()
        site.until(lambda: ctx.cancelled)
        noticed.open()

    noticed, agent = Gate(), site.agent()
    script(agent, call("act"))
    site.worker()
    loop = site.start(agent)
    started.wait()
    site.commit(loop.stop())
    noticed.wait()
    assert loop.tool_calls[0].status == "cancelled"


@pytest.mark.parametrize("resumes", [True, False])
def test_a_pause_lets_a_running_tool_finish_once(site, resumes):
    @site.tools.tool
    def act(ctx: CallContext) -> str:
        site.elsewhere(ctx.loop.id, Loop.pause)
        if resumes:
            site.elsewhere(ctx.loop.id, Loop.resume)
        site.note("ran")
        return "ok"

    agent = site.agent()
    script(agent, call("act"), "Done.")
    loop = site.run(agent)
    assert (loop.status, loop.tool_calls[0].result) == ("completed" if resumes else "paused", "ok")
    if not resumes:
        site.commit(loop.resume())
        run_jobs()
    assert (loop.output, site.notes()) == ("Done.", ["ran"])


def test_a_tool_that_stops_its_own_loop_keeps_its_result_and_its_writes(site):
    @site.tools.tool
    def hang_up(ctx: CallContext) -> str:
        ctx.loop.update_state(outcome="resolved")
        ctx.loop.stop()
        site.note(ctx.loop.state["outcome"])
        site.elsewhere(ctx.loop.id, lambda loop: loop.update_state(locked=False))
        return "Bye."

    agent = site.agent()
    script(agent, call("hang_up"))
    loop = site.run(agent)
    assert (loop.status, loop.tool_calls[0].result, site.notes()) == (
        "stopped",
        "Bye.",
        ["resolved"],
    )
    assert loop.state == {"outcome": "resolved", "locked": False}


def test_a_rolled_back_control_has_no_effect(site):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.start(agent)
    loop.stop()
    assert loop.status == "stopped"
    site.db.session.rollback()
    run_jobs()
    assert loop.output == "Hi."


def test_a_control_rereads_the_loop(site):
    loop = site.start(site.agent())
    assert loop.status == "queued"
    site.elsewhere(loop.id, Loop.stop)
    with pytest.raises(InvalidTransition, match="has stopped"):
        loop.pause()


def test_asking_for_what_holds_does_nothing_and_the_wrong_state_raises(site):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.start(agent)
    for control in Loop.resume, Loop.unfreeze, Loop.pause, Loop.freeze, Loop.stop:
        site.commit(control(loop))
        before = (loop.status, loop._revision)
        site.commit(control(loop))
        assert (loop.status, loop._revision) == before

    done = site.run(agent)
    for control in Loop.pause, Loop.resume, Loop.stop:
        with pytest.raises(InvalidTransition, match="has completed"):
            control(done)


def test_a_frozen_loop_takes_no_work_and_no_messages(site):
    agent = site.agent()
    script(agent, "Hi.", "Later.")
    loop = site.start(agent)
    site.commit(loop.send("Remember", at=timedelta(hours=1)), loop.freeze())
    run_jobs()
    assert (loop.status, loop.reason) == ("paused", "frozen")
    for control in Loop.resume, lambda loop: loop.send("Hello?"):
        with pytest.raises(InvalidTransition, match="unfreeze"):
            control(loop)

    site.commit(loop.unfreeze())
    run_jobs()
    site.commit(loop.freeze())
    skip_time(3601)
    run_jobs()
    assert loop.output == "Hi."
    site.commit(loop.unfreeze())
    run_jobs()
    assert loop.output == "Later."


def test_state_is_merged_under_the_lock(site):
    loop = site.start(site.agent(), state={"a": 0})
    loop_id = loop.id
    loop.update_state(b=1)
    other = site.meanwhile(lambda: site.db.session.get(Loop, loop_id).update_state(c=2))
    site.until_blocked()
    site.commit()
    other.result()
    assert site.fresh(loop).state == {"a": 0, "b": 1, "c": 2}


def test_the_hosts_foreign_key_to_a_loop_blocks_no_step(site):
    site.sql("CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops)")
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.start(agent)
    with site.runtime.engine.begin() as request:
        request.execute(sa.text("INSERT INTO ticket VALUES (:id)"), {"id": loop.id})
        run_jobs()
    assert loop.output == "Hi."


def test_steps_are_read_committed_whatever_the_hosts_default(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "SERIALIZABLE"})

    @site.tools.tool
    def act(ctx: CallContext) -> str:
        site.note(ctx.loop.agent)
        site.elsewhere(ctx.loop.id, lambda loop: loop.send("Meanwhile"))
        return "ok"

    agent = site.agent()
    model = script(agent, call("act"), "Done.")
    loop = site.run(agent)
    assert (loop.tool_calls[0].attempts, site.notes()) == (1, ["Support"])
    assert sent(model.requests[1])[-1] == ("user", "Meanwhile")


def test_a_loop_can_be_deleted_in_the_middle_of_a_step(site):
    @site.tools.tool
    def act(ctx: CallContext):
        site.note("undone")
        site.elsewhere(ctx.loop.id, Loop.delete)

    agent = site.agent()
    script(agent, [call("act"), call("act")])
    loop = site.run(agent)
    assert site.notes() == site.sql("SELECT id FROM solid_loop.messages") == site.jobs() == []
    with pytest.raises(InvalidTransition, match="was deleted"):
        loop.pause()


def test_an_abandoned_tools_message_does_not_undo_the_stop(site):
    @site.tools.tool
    def remind(ctx: CallContext):
        site.elsewhere(ctx.loop.id, lambda loop: loop.stop())
        site.commit(ctx.loop.send("Go on."))

    agent = site.agent()
    script(agent, call("remind"))
    loop = site.run(agent)
    assert (loop.status, loop.pending_messages) == ("stopped", [])


def test_state_is_changed_through_update_state_alone(site):
    loop = site.start(site.agent(), state={"tier": "gold"})
    with pytest.raises(TypeError, match="update_state"):
        loop.state["tier"] = "tin"
    copied = copy.deepcopy(loop.state)
    copied["seen"] = True
    site.commit(loop.update_state(**copied))
    golden = sa.select(Loop).where(Loop.state["tier"].astext == "gold")
    assert site.db.session.scalar(golden).state == {"tier": "gold", "seen": True}
