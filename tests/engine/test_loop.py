"""A loop from its start to its answer."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
import sqlalchemy as sa

from flask_solidloop import (
    Agent,
    CallContext,
    ConfigurationError,
    Image,
    InvalidTransition,
    Loop,
    Price,
    Provider,
    Reply,
    Usage,
)
from flask_solidloop.testing import UnscriptedRequest, call, run_jobs, script, skip_time
from tests.harness.site import said, sent


def test_an_agent_calls_a_tool_and_answers(site):
    @site.tools.tool
    def find_order(number: int) -> dict:
        """Look an order up."""
        return {"number": number, "status": "shipped"}

    agent = site.agent(system_prompt="Be brief.")
    model = script(agent, call("find_order", number=7), "It has shipped.")
    loop = site.run(agent, "Where is order 7?")

    result = '{"number": 7, "status": "shipped"}'
    assert (loop.status, loop.output, loop.steps) == ("completed", "It has shipped.", 2)
    assert said(loop) == [
        ("user", "Where is order 7?"),
        ("assistant", ""),
        ("tool", result),
        ("assistant", "It has shipped."),
    ]
    assert sent(model.requests[1]) == [("system", "Be brief."), *said(loop)[:3]]
    assert model.requests[0]["tools"][0]["function"]["description"] == "Look an order up."
    [made] = loop.tool_calls
    assert (made.name, made.arguments, made.result) == ("find_order", {"number": 7}, result)
    assert (made.status, made.attempts, made.is_error) == ("completed", 1, False)
    [session] = loop.mcp_sessions
    assert (session.name, [tool.name for tool in session.tools]) == ("shop", ["find_order"])


def test_a_rolled_back_start_leaves_no_loop_and_no_job(site):
    site.agent().start("Hello")
    site.db.session.rollback()
    assert site.sql("SELECT id FROM solid_loop.loops") == []
    assert site.sql("SELECT message_id FROM dramatiq.queue") == []


def test_a_job_delivered_twice_does_its_work_once(site):
    agent = site.agent()
    model = script(agent, "Hi.")
    loop = site.start(agent)
    [job] = site.jobs()
    step = site.claim(job)
    assert site.claim(job) is None
    site.finish(step)
    site.executor.perform(job)
    assert len(model.requests) == 1
    assert said(site.fresh(loop)) == [("user", "Hello"), ("assistant", "Hi.")]
    assert site.sql("SELECT message_id FROM dramatiq.queue") == []


def test_the_same_agent_subject_and_key_return_the_first_loop(site):
    agent, other = site.agent(), site.agent("Other")
    ann, bob = site.add(site.Customer()), site.add(site.Customer())
    first = site.start(agent, key="ticket-1", subject=ann)
    assert site.start(agent, "Again", key="ticket-1", subject=ann) is first
    assert said(first) == [("user", "Hello")]
    others = [
        site.start(agent, key="ticket-1", subject=bob),
        site.start(other, key="ticket-1", subject=ann),
        site.start(agent, key="ticket-1"),
    ]
    assert site.start(agent, key="ticket-1") is others[-1]
    assert len({first, *others}) == len(site.jobs()) == 4


def test_two_requests_that_race_with_one_key_get_one_loop(site):
    agent = site.agent()
    first = agent.start("Hello", key=17)
    second = site.meanwhile(lambda: agent.start("Hello", key="17").id)
    site.until_blocked()
    site.commit()
    assert second.result() == first.id


@pytest.mark.parametrize(
    "at", [timedelta(hours=1), datetime.now(UTC) + timedelta(hours=1)], ids=type
)
def test_a_loop_can_start_later(site, at):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.run(agent, at=at)
    assert (loop.status, loop.waiting_for, said(loop)) == ("waiting", "schedule", [])
    skip_time(3601)
    run_jobs()
    assert loop.output == "Hi."


def test_the_subject_reaches_settings_and_tools(site):
    @site.tools.tool
    def whoami(ctx: CallContext) -> str:
        return f"{ctx.principal.name} in {ctx.loop.title}, {ctx.tool_call.name} {ctx.attempt}"

    agent = site.agent(system_prompt=property(lambda self: f"Serve {self.subject.name}."))
    model = script(agent, call("whoami"), "Done.")
    customer = site.add(site.Customer(name="the buyer"))
    loop = site.run(agent, subject=customer, title="a ticket")
    assert sent(model.requests[1])[0] == ("system", "Serve the buyer.")
    assert loop.tool_calls[0].result == "the buyer in a ticket, whoami 1"
    assert loop.subject is customer
    assert site.db.session.scalars(Loop.for_subject(customer)).all() == [loop]


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_loop_whose_subject_was_deleted_fails(site, steps_before):
    site.tools.tool(lambda: site.note("ran"), name="act")
    agent = site.agent()
    script(agent, call("act"))
    loop = site.start(agent, subject=site.add(site.Customer()))
    for _ in range(steps_before):
        site.finish(site.claim())
    site.sql("DELETE FROM customer")
    run_jobs()
    assert (loop.status, loop.reason, loop.steps) == ("failed", "subject_deleted", steps_before)
    assert site.notes() == []


def test_tokens_and_cost_add_up(site):
    site.tools.tool(lambda: "ok", name="act")
    price = Price(input=2, output=10, cached=1)
    agent = site.agent(provider=Provider("test", price=price))
    usage = Usage(prompt=1000, completion=100, cached=400)
    script(agent, Reply(tool_calls=[call("act")], usage=usage), Reply("Done.", usage=usage))
    loop = site.run(agent)
    assert (loop.tokens_prompt, loop.tokens_cached, loop.tokens_total) == (2000, 800, 2200)
    assert (loop.messages[1].cost, loop.cost) == (Decimal("0.0026"), Decimal("0.0052"))
    assert loop.model_seconds > 0 < loop.tool_seconds


def test_an_unknown_price_is_not_zero(site):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.run(agent)
    assert loop.tokens_total > 0
    assert loop.cost is loop.messages[1].cost is None


def test_max_steps_pauses_and_resume_allows_as_many_again(site):
    site.tools.tool(lambda: "ok", name="act")
    agent = site.agent(max_steps=2)
    script(agent, *[call("act")] * 4)
    loop = site.run(agent)
    assert (loop.status, loop.reason, loop.steps) == ("paused", "max_steps", 2)
    assert [message.hidden for message in site.all_messages(loop)] == [False] * 5
    site.commit(loop.resume())
    run_jobs()
    assert (loop.status, loop.steps) == ("paused", 4)


def test_requests_only_grow_at_the_end_also_on_another_worker(site):
    site.tools.tool(lambda zz, a: "ok", name="act")
    prompts = iter(["First.", "Second."])
    agent = site.agent(system_prompt=property(lambda self: next(prompts)))
    model = script(agent, call("act", zz=1, a=2), call("act", zz=3, a=4), "Done.", "Again.")
    loop = site.start(agent)
    while site.jobs():
        site.runtime.history_cache.forget(loop.id)
        site.finish(site.claim())
    first, second, third = (json.dumps(request["messages"]) for request in model.requests)
    assert third.startswith(second[:-1])
    assert second.startswith(first[:-1])
    assert len({json.dumps(request["tools"]) for request in model.requests}) == 1

    site.commit(loop.send("More"))
    run_jobs()
    assert sent(model.requests[3])[0] == ("system", "Second.")


def test_the_wire_log_has_each_exchange_exactly_and_no_key(site):
    site.tools.tool(lambda: "x" * 2000, name="act")
    agent = site.agent(provider=Provider("test", api_key="sk-very-secret-key"))
    model = script(agent, *[call("act")] * 5, "Done.")
    picture = Image(bytes(range(256)) * 40, "image/png")
    loop = site.run(agent, ["Look", picture])

    turns = [event for event in loop.events if event.kind == "model"]
    assert [event.request for event in turns] == [r.content.decode() for r in model.http_requests]
    assert (turns[-1].status_code, turns[-1].request_headers["authorization"]) == (
        200,
        "[redacted]",
    )
    assert "Done." in turns[-1].response
    assert max(len(event._request_change) for event in turns) < 2500
    calls = [event for event in loop.events if event.tool_call_id]
    assert [event.label for event in calls] == ["tools/call act"] * 5
    assert {event.mcp_session_id for event in loop.events if event.kind == "mcp"} == {
        loop.mcp_sessions[0].id
    }
    assert loop.messages[0].content == ["Look", picture]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"content": " \n"}, ValueError, "empty"),
        ({"content": None}, TypeError, "not NoneType"),
        ({"content": "x" * 10_000_001}, ValueError, "up to 10,000,000"),
        ({"subject": 7}, TypeError, "row of one of your models"),
        ({"at": datetime(2030, 1, 1)}, ValueError, "time zone"),
        ({"at": 60}, TypeError, "timedelta"),
        ({"state": {"file": object()}}, ValueError, "JSON"),
        ({"state": {"ratio": float("nan")}}, ValueError, "JSON"),
        ({"state": [1]}, TypeError, "dict"),
        ({"key": ""}, ValueError, "1 to 500"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_start_says_why_and_spoils_nothing(site, options, error, words):
    site.note("the host's own")
    with pytest.raises(error, match=words):
        site.agent().start(**{"content": "Hello"} | options)
    site.commit()
    assert site.notes() == ["the host's own"]
    assert site.db.session.scalar(sa.select(Loop)) is None


def test_text_that_postgresql_cannot_hold_is_replaced(site):
    loop = site.start(site.agent(), "a\0b\ud83d", title="\0", state={"k\0": "\ud83d"}, key="\0")
    assert said(loop) == [("user", "a\ufffdb\ufffd")]
    assert (loop.title, loop.state) == ("\ufffd", {"k\ufffd": "\ufffd"})


def test_an_agent_must_be_registered(site):
    class Forgotten(Agent):
        pass

    with pytest.raises(ConfigurationError, match=r"Put @solidloop\.agent above"):
        Forgotten.start("Hello")


def test_a_property_that_gives_a_wrong_setting_fails_the_loop(site):
    loop = site.run(site.agent(provider=property(lambda self: "gpt-5")))
    assert (loop.status, loop.reason) == ("failed", "configuration")
    assert loop.error.startswith("Support.provider must be a Provider")


def test_an_unscripted_request_raises_in_the_test(site):
    agent = site.agent()
    script(agent)
    with pytest.raises(UnscriptedRequest):
        site.run(agent)


def test_wait_refuses_an_uncommitted_start_and_times_out_without_a_worker(site):
    loop = site.agent().start("Hello")
    with pytest.raises(InvalidTransition, match="commit"):
        loop.wait()
    site.commit()
    with pytest.raises(TimeoutError, match="flask solidloop worker"):
        loop.wait(timeout=0)
    assert not site.db.session().in_transaction()


def test_a_worker_runs_a_loop_against_a_real_socket(site, model):
    site.tools.tool(lambda: site.note("once"), name="act")
    model.says(call("act"), ["Do", "ne."])
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    assert loop.wait(30).output == "Done."
    assert site.notes() == ["once"]
