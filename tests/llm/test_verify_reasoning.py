"""`flask solidloop verify-reasoning`, against servers that keep or drop reasoning."""

import json
import re

import pytest

from flask_solidloop import Provider, Reply, Usage
from flask_solidloop.llm.reasoning_check import ReasoningCheck
from flask_solidloop.testing import Script, call, script
from tests.llm.asking import refusal
from tests.llm.bodies import history_in
from tests.llm.recordings import signatures_in

FIRST = Reply(reasoning="There are five.", tool_calls=[call("checkpoint")])


def reading(*keys, tells=True):
    """A model whose template shows it these keys of each message, and no others."""

    def answer(body):
        seen = " ".join(message.get(key) or "" for message in body["messages"] for key in keys)
        word = re.search(r"plum-\d+", seen) if tells else None
        return Reply(word[0] if word else "NONE", usage=Usage(100 + len(seen), 1))

    return [answer] * 12


def verify(site, *arguments):
    return site.app.test_cli_runner().invoke(args=["solidloop", "verify-reasoning", *arguments])


def test_a_secret_that_comes_back_proves_it(site):
    model = script(site.agent(system_prompt="Private."), FIRST, *reading("reasoning_content"))
    run = verify(site, "Support")

    assert run.exit_code == 0
    assert "With the default: received. The model repeated 'plum-" in run.output
    assert len(model.requests) == 2
    assert "Private." not in json.dumps(model.requests)
    assert site.sql("SELECT id FROM solid_loop.loops") == []


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("reasoning", 'Set reasoning_strategies = ["reasoning"]'),
        ("content", 'Set reasoning_strategies = ["xml"]'),
        ("nothing", "No strategy got through."),
    ],
)
def test_it_finds_the_strategy_that_gets_through(site, key, advice):
    script(site.agent(), FIRST, *reading(key))
    run = verify(site, "Support")

    assert run.exit_code == 1
    assert "With the default: NOT received." in run.output
    assert advice in run.output.splitlines()[-1]


def test_settings_that_need_a_loop_are_read_from_one_and_fallbacks_are_asked_too(site):
    provider = property(lambda self: Provider(self.subject.name, base_url="http://model.test"))
    agent = site.agent(provider=provider, fallbacks=[Provider("spare")])
    loop_id = site.start(agent, subject=site.add(site.Customer(name="theirs"))).id
    script(agent, FIRST, reading("reasoning_content")[0], "No thoughts.", "NONE")

    assert "--loop ID" in verify(site, "Support").output
    assert "Support has no loop 99" in verify(site, "Support", "--loop=99").output
    run = verify(site, "Support", f"--loop={loop_id}")
    first, kept, second, unknown = run.output.splitlines()
    assert (first, second, run.exit_code) == ("theirs (openai)", "spare (openai)", 1)
    assert ": received." in kept
    assert "cannot tell. The model did not reason." in unknown


def test_mistakes_are_told_without_a_traceback(site):
    script(site.agent(), refusal("Invalid API key", 401))
    assert "Did you mean 'Support'?" in verify(site, "suport").output
    assert "Error: HTTP 401: Invalid API key" in verify(site, "Support").output


def probed(dialect, *replies):
    model = Script(FIRST, *replies)
    return ReasoningCheck(Provider("m", dialect=dialect), model).test(None), model


def test_a_model_that_keeps_the_secret_is_given_away_by_its_token_count():
    finding, _ = probed("openai", *reading("reasoning_content", tells=False))
    assert finding.received is True
    assert "tokens longer" in finding.evidence


@pytest.mark.parametrize("dialect", ["anthropic", "gemini", "openai_responses"])
@pytest.mark.parametrize(
    ("without", "received"),
    [(Reply("NONE", usage=Usage(90, 1)), True), (Reply("NONE", usage=Usage(100, 1)), None)],
)
def test_a_signed_turn_is_replayed_as_it_was(dialect, without, received):
    finding, model = probed(dialect, Reply("NONE", usage=Usage(100, 1)), without)
    replay = history_in(model.requests[1])

    assert finding.received is received
    assert len(signatures_in(replay)) == 1
    assert "plum" not in json.dumps(replay)


def test_a_signed_turn_that_is_refused_was_not_received():
    finding, _ = probed("anthropic", refusal("Invalid signature"), "NONE")
    assert finding.received is False
    assert "Invalid signature" in finding.evidence
