"""How earlier reasoning goes back, and to whom."""

import json
from itertools import pairwise, permutations

import pytest

from flask_solidloop import Provider, Reply
from flask_solidloop.testing import Script, call
from tests.llm.asking import (
    DIALECTS,
    ask,
    delta,
    each_dialect,
    refusal,
    result,
    scripted,
    sent,
    stream,
    turn_of,
    user,
)
from tests.llm.bodies import calls_in, history_in, results_in, texts_in
from tests.llm.recordings import signatures_in

THOUGHT = "The order is 7."
NOTHING = {"messages": 0, "chars": 0, "inline_chars": 0, "tokens_est": 0}


def thinking(thought=THOUGHT):
    return Reply("Looking.", thought, [call("echo", text="hi")])


def replayed(dialect, strategies, first=None):
    """The request after a turn with reasoning, and what it says that it carried."""
    provider = scripted(dialect, first or thinking(), "Done.")
    turn = ask(provider)
    history = user(), turn_of(turn), *map(result, turn.tool_calls)
    reply = ask(provider, *history, reasoning_strategies=strategies)
    return history_in(provider.transport.requests[1]), reply.meta["reasoning_carried"]


@each_dialect
def test_a_loop_sends_reasoning_back_and_counts_it(site, scripted_agent, dialect):
    agent, model = scripted_agent(dialect, thinking(), "Done.")
    _, first, _, second = site.run(agent).messages

    assert (first.reasoning, first.meta["reasoning_carried"]) == (THOUGHT, NOTHING)
    assert second.meta["reasoning_carried"] == NOTHING | {
        "messages": 1,
        "chars": 15,
        "tokens_est": 4,
    }
    assert (THOUGHT in texts_in(model.requests[1])) == (dialect != "gemini")
    assert len(signatures_in(model.requests[1])) == (dialect != "openai")


def test_an_agents_strategies_reach_its_requests(site, scripted_agent):
    agent, model = scripted_agent("openai", thinking(), "Done.", reasoning_strategies=["xml"])
    carried = site.run(agent).messages[-1].meta["reasoning_carried"]

    assert model.requests[1]["messages"][1]["content"] == f"<think>{THOUGHT}</think>\nLooking."
    assert carried == {"messages": 1, "chars": 15, "inline_chars": 15, "tokens_est": 4}


@pytest.mark.parametrize(
    ("strategies", "keys", "inline"),
    [
        (None, ["reasoning_content"], False),
        (["echo"], ["reasoning_content"], False),
        (["echo", "xml"], ["reasoning_content"], False),
        (["echo", "xml!"], ["reasoning_content"], True),
        (["thoughts"], ["thoughts"], False),
        (["echo", "thoughts"], ["reasoning_content", "thoughts"], False),
        (["anthropic_signed", "xml"], [], True),
        ([], [], False),
    ],
    ids=str,
)
def test_each_strategy_in_chat_completions(strategies, keys, inline):
    (_, turn, _), carried = replayed("openai", strategies)
    assert [key for key, value in turn.items() if value == THOUGHT] == keys
    assert turn["content"].startswith("<think>") == inline
    assert (carried["messages"], carried["inline_chars"]) == (bool(keys or inline), 15 * inline)


@pytest.mark.parametrize("dialect", ["anthropic", "gemini"])
def test_a_signed_strategy_is_for_its_own_dialect_alone(dialect):
    other = {"anthropic": "gemini_signed", "gemini": "anthropic_signed"}[dialect]
    assert replayed(dialect, [f"{dialect}_signed", "xml"]) == replayed(dialect, None)
    assert replayed(dialect, [other]) == replayed(dialect, [])


@each_dialect
def test_no_strategy_sends_nothing(dialect):
    history, carried = replayed(dialect, [])
    assert carried == NOTHING
    assert THOUGHT not in json.dumps(history)
    assert "c2NyaXB0ZWQ=" not in texts_in(history)


def test_a_signed_strategy_sends_only_the_details_that_are_signed():
    signed = {"type": "reasoning.text", "index": 0, "text": "One.", "signature": "abc"}
    bare = {"type": "reasoning.text", "index": 1, "text": "Two."}
    first = stream(delta("stop", content="Hi.", reasoning_details=[signed, bare]))
    (_, turn), _ = replayed("openai", ["anthropic_signed"], first)
    assert turn["reasoning_details"] == [signed]


def test_thinking_without_a_signature_does_not_go_back_to_anthropic():
    block = {"type": "content_block_start", "index": 0}
    first = stream(
        block | {"content_block": {"type": "thinking", "thinking": THOUGHT, "signature": ""}},
        block | {"content_block": {"type": "text", "text": "Hi."}, "index": 1},
        {"type": "message_stop"},
    )
    (_, turn), carried = replayed("anthropic", None, first)
    assert (turn["content"], carried) == ([{"type": "text", "text": "Hi."}], NOTHING)


def test_a_server_that_refuses_its_own_field_gets_it_no_more(site, scripted_agent):
    refused = refusal("'messages.1': property 'reasoning_content' is unsupported")
    agent, model = scripted_agent("openai", thinking(), refused, thinking(), "Done.", max_retries=0)
    assert site.run(agent).output == "Done."
    assert [THOUGHT in texts_in(body) for body in model.requests] == [False, True, False, False]


def test_thinking_that_is_bound_to_an_older_prompt_is_stripped_once(site, scripted_agent):
    refused = refusal("messages.1.content.0: Invalid `signature` in `thinking` block")
    agent, model = scripted_agent("anthropic", thinking("Old."), refused, thinking("New."), "Done.")
    assert site.run(agent).output == "Done."
    thoughts = [{"Old.", "New."} & set(texts_in(body)) for body in model.requests]
    assert thoughts == [set(), {"Old."}, set(), {"New."}]


def test_a_refusal_that_stripping_does_not_mend_fails_the_loop(site, scripted_agent):
    agent, _ = scripted_agent("anthropic", thinking(), *[refusal("Invalid signature")] * 2)
    assert site.run(agent).error == "HTTP 400: Invalid signature"


def test_a_loop_can_change_its_dialect_between_any_two_turns(site, scripted_agent):
    # Each dialect follows each other one once.
    route = [DIALECTS[int(digit)] for digit in "0102031213230"]
    assert set(pairwise(route)) == set(permutations(DIALECTS, 2))
    turns = [
        Reply("", f"Thought {n} of {dialect}.", [call("echo", text=f"{n}{c}") for c in "ab"])
        for n, dialect in enumerate(route[:-1])
    ]
    provider = property(lambda self: Provider("m", dialect=route[self.loop.steps]))
    agent, model = scripted_agent("openai", *turns, "Done.", provider=provider)
    assert site.run(agent).output == "Done."

    for n, (dialect, body) in enumerate(zip(route, model.requests, strict=True)):
        history, texts = history_in(body), [f"{m}{c}" for m in range(n) for c in "ab"]
        assert [arguments["text"] for _, _, arguments in calls_in(history)] == texts
        assert [text for _, text in results_in(history)] == texts
        own = [f"Thought {m} of {dialect}." for m in range(n) if route[m] == dialect]
        thoughts = [text for text in texts_in(history) if text.startswith("Thought")]
        assert thoughts == ([] if dialect == "gemini" else own)
        signed = [signature == "c2NyaXB0ZWQ=" for _, signature in signatures_in(history)]
        if dialect == "gemini":
            # Another model's calls bear the stand-in that Google takes for a signature.
            assert signed == [earlier == "gemini" for earlier in route[:n]]
        else:
            assert signed == ([] if dialect == "openai" else [True] * len(own))


@each_dialect
def test_reasoning_goes_to_another_host_only_as_text_that_was_asked_for(dialect):
    turn = ask(Provider("m", dialect=dialect), transport=Script(thinking()))
    history = user(), turn_of(turn), result(turn.tool_calls[0])
    other = Provider("m", dialect=dialect, base_url="http://other.test")

    assert not {THOUGHT, "c2NyaXB0ZWQ="} & set(texts_in(sent(other, *history)))
    welded = sent(other, *history, reasoning_strategies=["echo", "xml"])
    assert f"<think>{THOUGHT}</think>\nLooking." in texts_in(welded)
