"""Layers that answer a turn themselves, or send it to another provider."""

import json

import pytest
from pydantic import BaseModel

from flask_solidloop import Budget, Compaction, Price, Provider, Reply
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import sent

NO = "I cannot help with that."
SUMMARY = "The user wrote that order 77 of card 1234 was refunded, and wants nothing more."


def long_loop(site, *replies):
    """Its second turn begins with a compaction."""
    agent = site.agent(compaction=Compaction(at_tokens=200, keep_tokens=20))
    model = script(agent, "Noted. " * 20, *replies)
    loop = site.run(agent, "Order 77 was refunded. " * 100)
    site.commit(loop.send("Go on."))
    return loop, model


def test_an_input_guards_reply_never_replaces_the_history(site):
    loop, model = long_loop(site, "Done.")

    @site.solidloop.llm_middlewares.use
    def guard(turn, call_next):
        if "refunded" in turn.request.messages[-1].content:
            turn.reply = Reply(NO)
        else:
            call_next(turn)

    run_jobs()
    assert loop.output == "Done."
    assert "Order 77" in sent(model.requests[-1])[0][1]
    assert NO not in json.dumps(model.requests)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [(NO, SUMMARY), (SUMMARY.replace("1234", "****"),) * 2],
    ids=["replaced", "masked"],
)
def test_an_output_guard_may_edit_a_summary_but_not_replace_it(site, edit, kept):
    loop, model = long_loop(site, SUMMARY, "Done.")

    @site.solidloop.llm_middlewares.use
    def guard(turn, call_next):
        call_next(turn)
        if "1234" in turn.reply.content:
            turn.reply.content = edit

    run_jobs()
    assert (loop.output, sent(model.requests[-1])[0][1].endswith(kept)) == ("Done.", True)


def test_a_client_in_place_of_ours_writes_summaries(site):
    loop, _ = long_loop(site)

    def own_client(turn, call_next):
        turn.reply = Reply(SUMMARY if turn.is_compaction else turn.request.messages[0].content)

    site.solidloop.llm_middlewares.replace("network_calling", own_client)
    run_jobs()
    assert loop.output.endswith(SUMMARY)


class Verdict(BaseModel):
    is_fine: bool


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_guards_reply_is_not_sent_for_correction(site, asks_first):
    @site.solidloop.llm_middlewares.use
    def guard(turn, call_next):
        is_blocked = turn.request.messages[-1].content == "Blocked."
        if asks_first or not is_blocked:
            call_next(turn)
        if is_blocked:
            turn.reply = Reply(NO)

    agent = site.agent(output_type=Verdict)
    model = script(agent, *[Verdict(is_fine=True)] * 2)
    loop = site.run(agent, "Blocked.")
    assert (loop.reason, len(loop.messages), len(model.requests)) == ("refused", 1, asks_first)
    assert NO in loop.error


def test_a_layers_reply_that_fits_is_the_output(site):
    cached = Reply('{"is_fine": true}')
    site.solidloop.llm_middlewares.use(lambda turn, call_next: setattr(turn, "reply", cached))
    assert site.run(site.agent(output_type=Verdict)).output == Verdict(is_fine=True)


def route(site, provider, only_summaries=False):
    @site.solidloop.llm_middlewares.use
    def reroute(turn, call_next):
        turn.request.headers["x-loop"] = "7"
        turn.request.params.setdefault("metadata", {})["loop"] = "7"
        if turn.is_compaction or not only_summaries:
            turn.provider = provider
        call_next(turn)


def test_another_provider_gets_its_own_settings_and_the_layers_edits(site):
    secret = {"headers": {"x-key": "first"}, "params": {"seed": 1, "metadata": {"team": "a"}}}
    agent = site.agent(provider=Provider("first", **secret))
    route(site, Provider("second", headers={"x-own": "2"}, params={"top_p": 0.5}))
    model = script(agent, "Hi.")
    site.run(agent)
    headers, body = model.http_requests[0].headers, model.requests[0]
    assert [headers.get(name) for name in ("x-key", "x-own", "x-loop")] == [None, "2", "7"]
    assert [body.get(key) for key in ("seed", "top_p", "metadata")] == [None, 0.5, {"loop": "7"}]


def test_an_unpriced_provider_does_not_escape_a_cost_budget(site):
    priced = Provider("first", price=Price(input=1, output=1))
    agent = site.agent(provider=priced, budget=Budget(cost=5))
    route(site, Provider("home-made"))
    model = script(agent, "Hi.")
    assert (site.run(agent).reason, model.requests) == ("configuration", [])


@pytest.mark.parametrize(("first", "second"), [(8000, 1_000_000), (1_000_000, 8000)])
def test_the_request_is_sized_for_the_provider_that_gets_it(site, first, second):
    site.tools.tool(lambda: "x" * 50_000, name="act")
    agent = site.agent(provider=Provider("first", context_window=first))
    route(site, Provider("second", context_window=second))
    model = script(agent, call("act"), "Done.")
    assert site.run(agent).output == "Done."
    assert (len(sent(model.requests[-1])[-1][1]) == 50_000) == (second > first)


@pytest.mark.parametrize("window", [3000, 1_000_000])
def test_summaries_go_to_a_model_with_another_window(site, window):
    site.tools.tool(lambda: "x" * 2000, name="act")
    agent = site.agent(provider=Provider("main", context_window=8000))
    route(site, Provider("cheap", context_window=window), only_summaries=True)
    turns = iter([*[call("act")] * 20, "Done."])
    model = script(agent, *[lambda body: next(turns) if "tools" in body else "A summary."] * 50)
    assert site.run(agent).output == "Done."
    sizes = [len(json.dumps(body)) // 4 for body in model.requests if body["model"] == "cheap"]
    assert 0 < max(sizes) < window
