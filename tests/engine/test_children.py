"""Agents as tools."""

import random
from contextlib import suppress

import httpx
import pytest
from pydantic import BaseModel

from flask_solidloop import Budget, CallContext, InvalidTransition, Loop, Reply, Usage
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import said


def echo(body):
    return body["messages"][0]["content"].upper()


@pytest.fixture
def child(site):
    return site.agent("FactChecker")


@pytest.fixture
def parent(site, child):
    return site.agent(mcps=[child.as_tool("Check a fact.")])


def checks(*tasks):
    return [call("fact_checker", task=task) for task in tasks]


def test_children_run_on_the_same_subject_and_answer_their_own_calls(site, parent, child):
    model = script(parent, checks("one", "two"), "Done.")
    script(child, echo, echo)
    loop = site.run(parent, subject=site.add(site.Customer()))
    assert said(loop)[2:] == [("tool", "ONE"), ("tool", "TWO"), ("assistant", "Done.")]
    assert {(it.parent, it.subject) for it in loop.children} == {(loop, loop.subject)}
    assert model.requests[0]["tools"][0]["function"]["description"] == "Check a fact."


def test_a_typed_task_is_validated_and_passed_as_json(site, child):
    class Claim(BaseModel):
        year: int

    parent = site.agent(mcps=[child.as_tool("Check.", name="check", input_type=Claim)])
    script(parent, [call("check", year="soon"), call("check", year=1969)], "Done.")
    script(child, echo)
    bad, good = site.run(parent).tool_calls
    assert (bad.is_error, good.result) == (True, '{"YEAR":1969}')


def test_a_childs_failure_is_an_error_result_without_its_details(site, parent, child):
    child.system_prompt = property(lambda self: {}["a password"])
    script(parent, checks("one"), "Sorry.")
    loop = site.run(parent)
    assert loop.tool_calls[0].result == "The agent failed without an answer (exception)."
    assert (loop.output, loop.tool_calls[0].is_error) == ("Sorry.", True)


def test_nesting_has_a_limit(site):
    agent = site.agent("Nested")
    agent.mcps = [agent.as_tool("Go deeper.")]
    script(agent, *[call("nested", task="on")] * 6, *["Up."] * 6)
    loop = site.run(agent)
    for _ in range(5):
        [loop] = loop.children
    assert "nested 5 deep" in loop.tool_calls[0].result


def test_children_spend_their_parents_budget(site, parent, child):
    site.tools.tool(lambda: "ok", name="act")
    parent.budget = Budget(tokens=1000)
    script(parent, Reply(tool_calls=checks("one"), usage=Usage(100)), "Done.")
    script(child, Reply(tool_calls=[call("act")], usage=Usage(900)), "Checked.")
    loop = site.run(parent)
    assert [(it.status, it.reason) for it in [loop, *loop.children]] == [("paused", "budget")] * 2
    site.commit(loop.resume(budget=Budget(tokens=5000)))
    run_jobs()
    assert (loop.output, loop.tool_calls[0].result) == ("Done.", "Checked.")


def test_a_childs_approval_is_its_parents_too(site, parent, child):
    asked = []
    parent.on_approval_needed = lambda self, made: asked.append((self.loop.agent, made.name))
    site.tools.tool(lambda: "ok", name="refund", requires_approval=True)
    script(parent, checks("one"), "Done.")
    script(child, call("refund"), "Refunded.")
    loop = site.run(parent).wait(0)
    [made] = loop.pending_approvals
    assert (loop.waiting_for, made.loop.parent, asked) == (
        "approval",
        loop,
        [("Support", "refund")],
    )
    made.approve()
    assert loop.waiting_for == "children"
    site.commit()
    run_jobs()
    assert loop.output == "Done."


@pytest.mark.parametrize("from_inside", [True, False])
def test_a_stop_is_passed_down(site, parent, child, from_inside):
    @site.tools.tool
    def act(ctx: CallContext):
        ctx.loop.parent.stop() if from_inside else ctx.defer()

    script(parent, checks("one", "two"))
    script(child, call("act"), call("act"))
    loop = site.run(parent)
    site.commit(loop.stop())
    assert {it.status for it in [loop, *loop.children]} == {"stopped"}
    assert {made.status for made in loop.tool_calls} == {"cancelled"}


@pytest.mark.parametrize(("control", "words"), [("stop", "stopped"), ("delete", "deleted")])
def test_a_parent_goes_on_when_its_child_is_taken_away(site, parent, child, control, words):
    site.tools.tool(lambda: "ok", name="refund", requires_approval=True)
    script(parent, checks("one"), "Done.")
    script(child, call("refund"))
    loop = site.run(parent)
    site.commit(getattr(loop.children[0], control)())
    run_jobs()
    assert words in loop.tool_calls[0].result
    assert loop.output == "Done."


def test_twenty_children_finish_on_one_thread(site, parent, child):
    script(parent, checks(*[f"task {n}" for n in range(20)]), "Done.")
    script(child, *[echo] * 20)
    site.worker(threads=1)
    loop = site.start(parent).wait(60)
    assert [made.result for made in loop.tool_calls] == [f"TASK {n}" for n in range(20)]


def test_stopping_a_parent_as_its_children_finish_never_deadlocks(site, parent, child, caplog):
    script(parent, *[lambda body: "Done." if body["messages"][1:] else checks(*"x" * 20)] * 10)
    script(child, *[echo] * 100)
    site.worker(threads=8)
    for finished in random.Random(1).sample(range(1, 20), 4):
        loop = site.start(parent)
        site.until(lambda: sum(bool(it.result) for it in loop.tool_calls) >= finished)  # noqa: B023
        with suppress(InvalidTransition):
            loop.stop()
        site.commit()
        assert all(it.status.has_ended for it in [loop, *loop.children])
    assert "deadlock" not in caplog.text


def test_nothing_below_a_failed_child_goes_on(site):
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True)
    payer = site.agent("Payer")

    def on_status(self, previous):
        assert self.loop.status != "waiting"

    middle = site.agent("Middle", mcps=[payer.as_tool("Pay.")], on_status=on_status)
    root = site.agent(mcps=[middle.as_tool("Delegate.")])
    script(root, call("middle", task="Go."), "It failed.")
    script(middle, call("payer", task="Go."))
    script(payer, call("pay"))  # In case it gets that far.
    loop = site.run(root)
    [child] = loop.children
    assert (loop.status, child.status, child.children[0].status) == (
        "completed",
        "failed",
        "stopped",
    )
    assert loop.pending_approvals == []


def test_stop_reaches_a_child_that_was_reopened_by_hand(site):
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True)
    payer = site.agent("Payer")
    root = site.agent(mcps=[payer.as_tool("Pay."), site.tools])
    script(root, call("payer", task="Go."), call("pay"))
    script(payer, "Done.", call("pay"))
    loop = site.run(root)
    site.commit(loop.children[0].send("Once more."))
    run_jobs()
    assert len(loop.pending_approvals) == 2
    site.commit(loop.stop())
    assert (loop.children[0].status, loop.pending_approvals) == ("stopped", [])


def test_a_failed_child_cannot_go_on_once_its_parent_has_been_told(site, parent, child):
    script(parent, checks("one"), checks("one"), "Done.")
    script(child, httpx.Response(400), "Checked.")
    failed, _ = site.run(parent).children
    for control in failed.resume, lambda: failed.send("Go on."):
        with pytest.raises(InvalidTransition, match="parent has gone on"):
            control()


def test_a_child_acts_as_its_parents_principal_unless_it_names_its_own(site):
    @site.tools.tool
    def who(ctx: CallContext):
        return str(ctx.principal)

    plain, own = site.agent("Plain"), site.agent("Own", mcp_principal="auditor")
    middle = site.agent("Middle", mcps=[plain.as_tool("Ask."), own.as_tool("Ask.")])
    root = site.agent(mcps=[middle.as_tool("Ask.")], mcp_principal="guest")
    script(root, call("middle", task="?"), "Done.")
    script(middle, [call("plain", task="?"), call("own", task="?")], "Done.")
    for agent in plain, own:
        script(agent, call("who"), "Done.")
    [child] = site.run(root, subject=site.add(site.Customer())).children
    assert [it.tool_calls[0].result for it in child.children] == ["guest", "auditor"]


def test_a_subjects_loops_leave_out_children_and_their_forks(site, parent, child):
    script(parent, checks("one"), "Done.")
    script(child, "Likely fraud.")
    loop = site.run(parent, subject=(customer := site.add(site.Customer())))
    [note] = loop.children
    site.commit(copy := note.fork(note.messages[-1]))
    found = site.db.session.scalars
    assert found(Loop.for_subject(customer)).all() == [loop]
    assert found(Loop.for_subject(customer, children=True)).all() == [copy, note, loop]
