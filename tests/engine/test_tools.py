"""A tool call in a loop: its result, its writes and its errors."""

import threading

import pytest

from flask_solidloop import Call, CallContext, Image, ToolError
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.harness.site import said, sent

UNKNOWN = (
    "It may or may not have taken effect: check before you try it again. Its changes to the app's "
    "database were undone, except any that it had committed itself."
)


def test_a_tools_writes_commit_with_its_result(site):
    seen = []

    @site.tools.tool
    def act() -> str:
        site.note("written")
        site.db.session.flush()
        seen.append(site.notes())
        return "ok"

    agent = site.agent()
    script(agent, call("act"), "Done.")
    site.run(agent)
    assert (seen, site.notes()) == ([[]], ["written"])


def test_no_connection_of_ours_is_held_while_a_model_or_a_tool_works(site):
    held = []

    def look(*_):
        held.append(site.runtime.engine.pool.checkedout())
        return call("act") if len(held) == 1 else "ok"

    @site.tools.tool
    def act(ctx: CallContext) -> str:
        return look(ctx.principal.name)

    agent = site.agent(system_prompt=property(lambda self: self.subject.name))
    script(agent, look, look)
    site.run(agent, subject=site.add(site.Customer(name="the buyer")))
    assert held == [0, 0, 0]


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ToolError("No such order."), "No such order."),
        (KeyError("a password"), f"act failed with KeyError. {UNKNOWN}"),
        (SystemExit(3), f"act failed with SystemExit. {UNKNOWN}"),
    ],
    ids=repr,
)
def test_an_error_goes_to_the_model_and_undoes_the_tools_writes(site, error, told):
    @site.tools.tool
    def act(ctx: CallContext):
        site.note("undone")
        ctx.loop.update_state(touched=True)
        site.db.session.flush()
        raise error

    agent = site.agent()
    model = script(agent, call("act"), "Sorry.")
    loop = site.run(agent)
    [made] = loop.tool_calls
    assert (loop.output, made.status, made.result, made.is_error) == (
        "Sorry.",
        "failed",
        told,
        True,
    )
    assert (site.notes(), loop.state) == ([], {})
    assert "password" not in str(model.requests)
    assert ("Traceback" in (made.error or "")) != isinstance(error, ToolError)


@pytest.mark.parametrize("timing", ["", "DEFERRABLE INITIALLY DEFERRED"])
def test_a_write_that_the_database_refuses_is_the_tools_error(site, timing):
    site.sql(f"ALTER TABLE note ADD UNIQUE (text) {timing}")
    site.tools.tool(lambda: [site.note("same"), site.note("same")], name="act")
    agent = site.agent()
    script(agent, call("act"), "Sorry.")
    loop = site.run(agent)
    assert (loop.output, loop.tool_calls[0].result) == (
        "Sorry.",
        f"act failed with IntegrityError. {UNKNOWN}",
    )
    assert site.notes() == []


def test_a_tool_that_swallows_a_database_error_has_failed(site):
    @site.tools.tool
    def act() -> str:
        site.note("lost")
        try:
            site.db.session.execute(site.db.text("SELECT 1 / 0"))
        except Exception:
            return "All is well."

    agent = site.agent()
    script(agent, call("act"), "Sorry.")
    loop = site.run(agent)
    assert (loop.output, loop.tool_calls[0].is_error, site.notes()) == ("Sorry.", True, [])


@pytest.mark.parametrize(
    ("made", "told"),
    [
        (call("fnd"), "There is no tool 'fnd'. The tools are: find."),
        (call("find", number="seven"), "number"),
        (Call("", "find", '{"number": 1'), "not one whole JSON object"),
    ],
)
def test_a_call_that_cannot_run_goes_back_to_the_model(site, made, told):
    @site.tools.tool(requires_approval=True)
    def find(number: int):
        site.note("ran")

    agent = site.agent()
    script(agent, made, "Sorry.")
    loop = site.run(agent)
    assert told in loop.tool_calls[0].result
    assert (loop.output, loop.tool_calls[0].is_error, site.notes()) == ("Sorry.", True, [])


def test_async_tools_and_images_work(site):
    picture = Image(b"\x89PNG" * 100, "image/png")

    @site.tools.tool
    async def draw():
        site.note("drawn")
        return ["A chart:", picture]

    agent = site.agent()
    script(agent, call("draw"), "Nice.")
    loop = site.run(agent)
    assert (loop.tool_calls[0].result, site.notes()) == (["A chart:", picture], ["drawn"])
    [event] = [event for event in loop.events if event.tool_call_id]
    assert picture.base64 in event.response
    assert picture.base64.encode() not in event._response_body


@pytest.mark.parametrize(("read_only", "sequential"), [(True, None), (False, False)])
def test_calls_run_in_parallel_and_their_results_keep_their_order(site, read_only, sequential):
    together, first = threading.Barrier(3, timeout=30), Gate()

    @site.tools.tool(read_only=read_only)
    def act(n: int) -> int:
        together.wait()
        if n == 0:
            first.wait()
        return n

    agent = site.agent(sequential_tool_calls=sequential)
    model = script(agent, [call("act", n=n) for n in range(3)], "Done.")
    site.worker()
    loop = site.start(agent)
    site.until(lambda: [made.result for made in loop.tool_calls] == [None, "1", "2"])
    first.open()
    loop.wait(30)
    assert sent(model.requests[1])[2:] == [("tool", "0"), ("tool", "1"), ("tool", "2")]


def test_sequential_calls_each_see_the_one_before(site):
    @site.tools.tool
    def act(n: int) -> int:
        site.note(str(n))
        return len(site.notes())

    agent = site.agent(sequential_tool_calls=True)
    script(agent, [call("act", n=n) for n in range(4)], "Done.")
    loop = site.start(agent)
    site.finish(site.claim())
    assert len(site.jobs()) == 1
    run_jobs()
    assert said(loop)[2:6] == [("tool", str(n)) for n in range(4)]


def test_two_tools_of_one_name_fail_the_loop_with_the_fix(site):
    other = type(site.tools)("other")
    for toolset in site.tools, other:
        toolset.tool(lambda: "ok", name="act")
    loop = site.run(site.agent(mcps=[site.tools, other]))
    assert loop.reason == "configuration"
    assert "prefix=" in loop.error


def test_more_calls_than_the_limit_fail_the_turn(site):
    agent = site.agent()
    script(agent, [call("act")] * 1001)
    loop = site.run(agent)
    assert (loop.status, loop.tool_calls) == ("failed", [])
    assert "The limit is 1,000" in loop.error


def test_two_credits_in_one_turn_both_count(site):
    site.sql("INSERT INTO customer VALUES (1, '0')")
    has_read = Gate()

    @site.tools.tool
    def credit(dollars: int) -> str:
        account = site.db.session.get(site.Customer, 1)
        balance = int(account.name)
        has_read.wait()
        account.name = str(balance + dollars)
        return account.name

    site.tools.tool(lambda: "Seen.", name="look", read_only=True)
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True)
    made = [call("pay"), call("credit", dollars=10), call("credit", dollars=20), call("look")]
    script(agent := site.agent(), made)
    site.worker()
    loop = site.start(agent)
    has_read.reached()
    site.until(lambda: loop.tool_calls[3].result)
    assert [it.status for it in loop.tool_calls[:3]] == ["awaiting_approval", "running", "pending"]
    has_read.open()
    site.until(lambda: loop.tool_calls[2].result)
    assert [it.result for it in loop.tool_calls] == [None, "10", "30", "Seen."]
