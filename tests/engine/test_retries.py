"""Transient faults, fallbacks and budgets."""

from decimal import Decimal

import httpx
import pytest

from flask_solidloop import Budget, Finish, Price, Provider, Reply, Usage
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.waiting import until

BUSY = httpx.Response(529, json={"error": {"message": "Overloaded"}})


def seconds_to_wait(loop):
    return (loop._due_at - loop.updated_at).total_seconds()


def test_a_slow_run_of_jobs_leaves_its_own_retry_for_later(site):
    def outlast_the_delay(body):
        until(lambda: site.sql("SELECT FROM solid_loop.loops WHERE due_at < now() AND id = 1"))
        return "Done."

    agent = site.agent()
    script(agent, BUSY, outlast_the_delay, "At last.")
    retried, other = site.start(agent), site.start(agent)
    run_jobs()
    assert (retried.waiting_for, other.output) == ("retry", "Done.")


@pytest.mark.usefixtures("still_clock")
def test_retries_back_off_then_fall_back_then_fail_and_resume_continues(site):
    agent = site.agent(provider=Provider("first"), fallbacks=[Provider("second")], max_retries=2)
    model = script(agent, *[BUSY] * 6, "At last.")
    loop = site.run(agent)
    waits = []
    while loop.status == "waiting":
        waits.append(seconds_to_wait(loop))
        skip_time(60)
        run_jobs()
    assert [request["model"] for request in model.requests] == ["first"] * 3 + ["second"] * 3
    assert all(most / 2 <= wait <= most for wait, most in zip(waits, [1, 2, 1, 2], strict=True))
    assert len(set(waits)) == 4
    assert (loop.status, loop.reason) == ("failed", "retries_exhausted")
    assert "Overloaded" in loop.error

    site.commit(loop.resume())
    run_jobs()
    assert (loop.output, loop.steps, model.requests[-1]["model"]) == ("At last.", 1, "first")


def test_the_providers_retry_after_is_obeyed(site):
    agent = site.agent()
    script(agent, httpx.Response(429, headers={"retry-after": "1000"}))
    loop = site.run(agent)
    assert 1000 <= seconds_to_wait(loop) <= 1100
    site.commit(loop.send("Hurry"))
    assert run_jobs() == 0


def test_a_long_wait_goes_to_the_fallback_at_once(site):
    agent = site.agent(fallbacks=[Provider("second")])
    script(agent, httpx.Response(429, headers={"retry-after": "1000"}), "Hi.")
    assert site.run(agent).messages[1].model == "second"


@pytest.mark.parametrize(
    ("answer", "reason", "words"),
    [
        (httpx.Response(401, json={"error": {"message": "Bad key"}}), "provider_error", "Bad key"),
        (Reply("Once upon a", finish=Finish.LENGTH), "truncated", "output tokens"),
        (Reply(finish=Finish.REFUSED, refusal="I cannot."), "refused", "I cannot."),
    ],
)
def test_a_permanent_fault_fails_the_loop_at_once(site, answer, reason, words):
    agent = site.agent(fallbacks=[Provider("second")])
    script(agent, answer)
    loop = site.run(agent)
    assert (loop.status, loop.reason, len(loop.messages)) == ("failed", reason, 1)
    assert words in loop.error


UNAVAILABLE = [
    (402, {"message": "Insufficient credits"}),
    (429, {"message": "You exceeded your current quota", "code": "insufficient_quota"}),
    (400, {"message": "Your credit balance is too low to access the Anthropic API."}),
    (404, {"message": "The model `first` does not exist", "code": "model_not_found"}),
    (404, {"message": "model: first", "type": "not_found_error"}),
    (404, {"message": "models/first is not found for API version v1beta"}),
    (404, {"message": "model 'first' not found"}),
    (400, {"message": "It is gone", "code": "model_decommissioned"}),
    (200, {"message": "You exceeded your current quota", "code": "insufficient_quota"}),
]


@pytest.mark.parametrize(("status", "error"), UNAVAILABLE)
def test_no_credit_or_no_such_model_goes_to_the_fallback_at_once(site, status, error):
    agent = site.agent(provider=Provider("first"), fallbacks=[Provider("second")])
    refusals = [httpx.Response(status, json={"error": error}) for _ in range(3)]
    model = script(agent, refusals[0], "Hi.", *refusals[1:])
    assert site.run(agent).output == "Hi."
    assert site.run(agent).reason == "provider_error"
    assert [request["model"] for request in model.requests] == ["first", "second"] * 2


def test_the_words_of_a_garbled_call_are_not_taken_for_the_providers(site):
    error = {"code": "tool_use_failed", "failed_generation": '{"why": "insufficient balance'}
    agent = site.agent()
    script(agent, httpx.Response(400, json={"error": error}))
    assert site.run(agent).waiting_for == "retry"


@pytest.fixture
def spender(site):
    site.tools.tool(lambda: "ok", name="act")

    def make(budget, turns):
        provider = Provider("test", price=Price(input=1000, output=0))
        agent = site.agent(provider=provider, budget=budget)
        script(agent, *[Reply(tool_calls=[call("act")], usage=Usage(100, 0))] * turns)
        return agent

    return make


@pytest.mark.parametrize(
    ("budget", "more"),
    [(Budget(tokens=300), Budget(tokens=301)), (Budget(cost=0.3), Budget(cost=Decimal("0.4")))],
)
def test_a_budget_pauses_before_the_next_request(site, spender, budget, more):
    loop = site.run(spender(budget, turns=4))
    assert (loop.status, loop.reason, loop.steps) == ("paused", "budget", 3)
    site.commit(loop.resume())
    run_jobs()
    assert (loop.reason, loop.steps) == ("budget", 3)
    site.commit(loop.resume(budget=more))
    run_jobs()
    assert (loop.reason, loop.steps) == ("budget", 4)


def test_a_budget_of_seconds_counts_work_and_not_waiting(site):
    agent = site.agent(budget=Budget(seconds=600))
    script(agent, "One.", "Two.")
    loop = site.run(agent)
    skip_time(3600)
    site.commit(loop.send("More"))
    run_jobs()
    assert loop.output == "Two."
    site.commit(loop.send("More"), loop.resume(budget=Budget(seconds=loop.model_seconds / 2)))
    run_jobs()
    assert loop.reason == "budget"


def test_resume_changes_only_the_parts_of_the_budget_that_it_names(site, spender):
    loop = site.run(spender(Budget(tokens=200, cost=0.4), turns=9))
    site.commit(loop.resume(budget=Budget(tokens=900)))
    run_jobs()
    assert (loop.reason, loop.cost) == ("budget", Decimal("0.4"))


@pytest.mark.parametrize(
    ("model", "address"),
    [
        ("gemma-3", "https://generativelanguage.googleapis.com"),
        ("deepseek-chat", "http://localhost:11434"),
        ("mistral-small-latest", "http://192.168.1.20:8000"),
        ("gpt-4o", "http://ollama:11434"),
    ],
)
def test_a_model_listed_without_a_price_or_run_locally_is_unpriced(site, model, address):
    provider = Provider(model, base_url=address)
    free, capped = site.agent("Free", provider=provider), site.agent(provider=provider)
    capped.budget = Budget(cost=1)
    script(free, "Hi."), script(capped, "Hi.")
    assert (site.run(free).cost, site.run(capped).reason) == (None, "configuration")


def test_a_cost_budget_without_a_price_fails_before_the_first_request(site):
    agent = site.agent(budget=Budget(cost=1))
    model = script(agent)
    loop = site.run(agent)
    assert (loop.reason, model.requests) == ("configuration", [])
    assert "price=Price(" in loop.error


def test_a_provider_that_reports_no_usage_still_meets_the_budget(site):
    agent = site.agent(provider=Provider("test", stream=False), budget=Budget(tokens=100))
    message = {"role": "assistant", "content": "word " * 100}
    script(agent, httpx.Response(200, json={"choices": [{"message": message}]}))
    loop = site.run(agent)
    site.commit(loop.send("More"))
    run_jobs()
    assert (loop.reason, loop.messages[1].is_estimate) == ("budget", True)
