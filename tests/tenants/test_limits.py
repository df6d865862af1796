"""Shared limits, through whole loops."""

import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import uuid4

import httpx
import pytest

from flask_solidloop import ConfigurationError, HttpServer, Limit, Price, Provider
from flask_solidloop.engine.throttling.capacity import expiry
from flask_solidloop.engine.throttling.reservations import OverLimit, Reservation
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die

PRICED = Provider("test", base_url="http://model.test/v1", price=Price(input=0, output=1000))


def costing_a_dollar(body):
    usage = {"prompt_tokens": 10, "completion_tokens": 1000}
    choice = {"message": {"content": "Done."}, "finish_reason": "stop"}
    return httpx.Response(200, json={"choices": [choice], "usage": usage})


def later(seconds):
    skip_time(seconds)
    run_jobs()


def completed(loops):
    return sum(loop.status == "completed" for loop in loops)


@pytest.mark.parametrize(
    ("key", "given", "fix"),
    [
        ("", {"concurrent": 1}, "takes a key first"),
        ("a\0", {"concurrent": 1}, "takes a key first"),
        ("a", {}, "leave the Limit out"),
        ("a", {"cost": None, "per": "month"}, "leave the Limit out"),
        ("a", {"concurrent": 2, "per": 60}, "concurrent= alone"),
        ("a", {"concurrent": 0}, "must be 1, 2, 3"),
        ("a", {"requests": 1.5, "per": 1}, "must be 1, 2, 3"),
        ("a", {"requests": 5}, "needs per="),
        ("a", {"requests": 5, "per": "minute"}, "'day' or 'month', not 'minute'"),
        ("a", {"requests": 5, "per": timedelta(days=32)}, "up to 31 days"),
        ("a", {"cost": "5", "per": 60}, "a number of zero or more"),
    ],
)
def test_a_bad_limit_is_refused_where_it_is_written(key, given, fix):
    with pytest.raises(ConfigurationError, match=fix):
        Limit(key, **given)


def test_limits_are_refused_where_they_cannot_apply(site):
    with pytest.raises(ConfigurationError, match="no tokens or cost"):
        HttpServer("erp", "http://erp.test", limits=[Limit("a", tokens=1, per=1)])
    with pytest.raises(ConfigurationError, match="a list of Limits"):
        site.tools.tool(lambda: 1, name="one", limits=Limit("a", concurrent=1))
    with pytest.raises(ConfigurationError, match="a list of Limits"):
        site.agent(limits=Limit("a", concurrent=1))


@pytest.mark.parametrize(
    ("per", "now", "expected"),
    [
        ("day", "2027-01-31T23:59", "2027-02-01"),
        ("month", "2027-01-31T23:59", "2027-02-01"),
        ("month", "2028-02-01T00:00", "2028-03-01"),
        ("month", "2027-12-15T12:00", "2028-01-01"),
    ],
)
def test_a_calendar_window_ends_at_midnight_in_utc(per, now, expected):
    at, end = (datetime.fromisoformat(each).replace(tzinfo=UTC) for each in (now, expected))
    assert expiry(per, at) == end


def test_over_a_rate_a_loop_waits_without_a_retry_or_a_message(site):
    agent = site.agent(limits=[Limit("api", requests=2, per=60)], max_retries=0)
    script(agent, *["Done."] * 5)
    loops = [site.run(agent) for _ in range(5)]
    assert [(loop.waiting_for, loop.limit) for loop in loops[1:3]] == [
        (None, None),
        ("limit", "api"),
    ]
    assert (run_jobs(), len(site.all_messages(loops[2]))) == (0, 1)
    later(30)
    assert completed(loops) == 2
    later(32)
    assert [loop.status for loop in loops[2:]] == ["completed", "completed", "waiting"]


@pytest.mark.usefixtures("still_clock")
def test_waiters_go_by_priority_and_in_turn_before_a_newcomer(site):
    agent = site.agent(limits=[Limit("api", requests=1, per=10)])
    model = script(agent, *["Done."] * 7)
    for tenant in "first", "a", "a", "a", "b":
        site.run(agent, tenant, tenant=tenant)
    site.run(agent, "urgent", priority=1)
    for _ in range(3):
        later(11)
    skip_time(11)
    site.run(agent, "new", tenant="a")
    asked = [request["messages"][0]["content"] for request in model.requests]
    assert (asked[:2], sorted(asked[2:4]), asked[4:]) == (["first", "urgent"], ["a", "b"], ["a"])


def test_a_cap_on_cost_holds_and_a_raised_one_takes_effect_within_a_minute(site):
    cap = [Decimal(3)]
    limits = property(lambda self: [Limit("spend", cost=cap[0], per=timedelta(days=7))])
    agent = site.agent(provider=PRICED, limits=limits)
    script(agent, *[costing_a_dollar] * 6)
    loops = [site.run(agent) for _ in range(6)]
    later(3600)
    assert completed(loops) == 3
    cap[0] = 5.5
    later(55)
    later(1)
    assert completed(loops) == 5


@pytest.mark.parametrize(
    ("limit", "why"),
    [
        (Limit("small", tokens=10, per=60), "'small' has tokens=10, and this request alone"),
        (Limit("spend", cost=10, per="month"), "'spend' has a cost, and no price is known"),
    ],
)
def test_a_request_that_could_never_be_admitted_fails_its_loop(site, limit, why):
    loop = site.run(site.agent(limits=[limit]), "word " * 100)
    assert (loop.reason, why in loop.error) == ("configuration", True)


def test_a_refusal_by_one_limit_takes_nothing_from_another(site):
    wide, narrow = Limit("a", requests=2, per=60), Limit("b", requests=1, per=60)
    both, one = site.agent(limits=[narrow, wide]), site.agent("Other", limits=[wide])
    script(both, "Done.")
    script(one, "Done.")
    loops = [site.run(agent) for agent in (both, both, one)]
    assert [loop.status for loop in loops] == ["completed", "waiting", "completed"]


def test_children_count_against_their_parents_limits_and_do_not_deadlock(site):
    helper = site.agent("Helper")
    limit = Limit("seats", concurrent=1, requests=2, per=60)
    agent = site.agent(limits=[limit], mcps=[helper.as_tool("Helps.")])
    script(agent, call("helper", task="Look"), "Done.")
    script(helper, "Found.")
    loop = site.run(agent)
    assert (loop.children[0].output, loop.limit) == ("Found.", "seats")
    later(62)
    assert loop.output == "Done."


def test_a_tools_calls_wait_and_count_no_attempt(site):
    site.tools.tool(
        lambda: "", name="post", read_only=True, limits=[Limit("erp", requests=2, per=9)]
    )
    agent = site.agent()
    script(agent, [call("post")] * 5, "Done.")
    loop = site.run(agent)
    assert (loop.limit, [each.attempts for each in loop.tool_calls]) == ("erp", [1, 1, 0, 0, 0])
    later(10)
    later(10)
    assert (loop.output, [each.attempts for each in loop.tool_calls]) == ("Done.", [1] * 5)


@pytest.mark.parametrize("control", ["pause", "stop", "delete"])
def test_a_waiting_loop_obeys_controls_and_holds_nobody_up(site, control):
    agent = site.agent(limits=[Limit("api", requests=1, per=10)])
    script(agent, *["Done."] * 3)
    _, halted, behind = (site.run(agent) for _ in range(3))
    site.commit(getattr(halted, control)())
    later(11)
    later(0.1)
    assert behind.output == "Done."
    if control != "delete":
        site.commit(halted.resume() if control == "pause" else halted.send("Again"))
        later(11)
        assert halted.output == "Done."


def test_a_dead_workers_slot_is_freed_and_its_request_stays_spent(site, monkeypatch):
    agent = site.agent(limits=[Limit("api", concurrent=1, requests=3, per=timedelta(days=1))])
    script(agent, die, "Done.", "Done.")
    loops = [site.start(agent)]
    with monkeypatch.context() as dying:
        dying.setattr("flask_solidloop.engine.throttling.reservations.Reservation.settle", print)
        site.run_until_death()
    loops += [site.run(agent), site.run(agent)]
    assert [loop.limit for loop in loops] == [None, "api", "api"]
    site.reap_later()
    later(3)
    assert completed(loops) == 2


def test_a_stopped_tool_keeps_its_slot_until_it_returns(site):
    gate, agent = Gate(), site.agent()
    site.tools.tool(lambda: gate.wait(), name="post", limits=[Limit("erp", concurrent=1)])
    script(agent, call("post"), call("post"), "Done.")
    site.worker()
    first = site.start(agent)
    gate.reached()
    site.commit(first.stop())
    second = site.start(agent)
    site.until(lambda: second.limit == "erp")
    gate.open()
    assert second.wait(30).output == "Done."


def test_two_workers_never_exceed_concurrent_whatever_the_order_of_limits(site, model):
    under_way, counts = set(), []

    def answer(body):
        under_way.add(threading.current_thread())
        counts.append(len(under_way))
        time.sleep(0.05)
        under_way.remove(threading.current_thread())
        return "Done."

    limits, model.rule = [Limit("a", concurrent=3), Limit("b", concurrent=4)], answer
    one = site.agent(provider=model.provider(), limits=limits)
    other = site.agent("Other", provider=model.provider(), limits=limits[::-1])
    loops = [site.start(agent) for agent in [one, other] * 15]
    site.worker(8), site.worker(8)
    assert {loop.wait(60).output for loop in loops} == {"Done."}
    assert (max(counts) <= 3, site.sql("SELECT key FROM solid_loop.limit_slots")) == (True, [])


@pytest.mark.parametrize("limit", [Limit("k", concurrent=40), Limit("k", requests=40, per=3600)])
def test_processes_that_race_for_a_roomy_limit_fill_it_exactly(site, make_site, limit):
    def take_all(runtime):
        taken = 0
        with suppress(OverLimit):
            while True:
                Reservation(runtime, uuid4()).take([limit], None)
                taken += 1
        return taken

    racers = [site.meanwhile(take_all, make_site().runtime) for _ in range(6)]
    assert sum(racer.result() for racer in racers) + take_all(site.runtime) == 40
