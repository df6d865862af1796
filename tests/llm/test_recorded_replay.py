"""Our next request against the one that each provider really accepted."""

import json

import pytest

from flask_solidloop.llm.arguments import parse_arguments
from tests.llm import oracles
from tests.llm.asking import HISTORY, ask, result, sent, turn_of, user
from tests.llm.bodies import calls_in, results_in
from tests.llm.recordings import RECORDINGS, needs_recordings, provider_of, signatures_in, walk

pytestmark = needs_recordings

GOOD = {name: each for name, each in RECORDINGS.items() if "error" not in each["expected"]}
FOLLOW_UPS = [n for n, each in GOOD.items() if f"{each['conversation']}.{each['turn'] - 1}" in GOOD]
REASONING_KEYS = {"reasoning", "reasoning_content", "thinking"}


def history_of(recording):
    return recording["request"]["body"][HISTORY[recording["dialect"]]]


def places_in(history):
    """Each signature, with its path and the keys that tell what kind of block bears it."""
    kinds = {"functionCall", "thought", "text", "thinking", "summary"}
    return {
        (signature.replace("-", "+").replace("_", "/"), (*path, *key, *sorted(held & kinds)))
        for path, block in walk(history)
        if isinstance(block, dict)
        for held in [{key for key, value in block.items() if value not in (None, False)}]
        for key, signature in signatures_in(block)
        if len(key) == 1
    }


def our_request(name):
    """Play the conversation up to this turn, with the results that the accepted request had."""
    recording = GOOD[name]
    accepted = history_of(recording)
    answered = list(zip(calls_in(accepted), results_in(accepted), strict=True))
    messages, shared = [user()], []
    for turn in range(recording["turn"]):
        if earlier := GOOD.get(f"{recording['conversation']}.{turn}"):
            reply = ask(provider_of(earlier))
            messages.append(turn_of(reply))
            for call in reply.tool_calls:
                wanted = (call.name, parse_arguments(call.arguments))
                shared.append(next(pair for pair in answered if pair[0][1:] == wanted))
                answered.remove(shared[-1])
                messages.append(result(call, shared[-1][1][1]))
            messages += [] if reply.tool_calls else [user()]
    return sent(provider_of(recording), *messages), shared


@pytest.fixture(scope="module")
def accepted_places():
    return {(r["dialect"], place) for r in GOOD.values() for _, place in places_in(history_of(r))}


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_the_next_request_has_the_calls_and_results_of_the_accepted_one(name):
    body, shared = our_request(name)
    ours = body[HISTORY[GOOD[name]["dialect"]]]
    calls, results = list(calls_in(ours)), list(results_in(ours))

    assert [call[1:] for call in calls] == [call[1:] for call, _ in shared]
    assert [text for _, text in results] == [text for _, (_, text) in shared]
    assert [call[0] for call in calls] == [call_id for call_id, _ in results]
    ids = [call[0] for call in calls if call[0]]
    assert len(set(ids)) == len(ids)


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_the_next_request_has_the_reasoning_of_the_accepted_one(name, accepted_places):
    recording, dialect = GOOD[name], GOOD[name]["dialect"]
    ours, accepted = our_request(name)[0][HISTORY[dialect]], history_of(recording)
    earlier = [r for r in GOOD.values() if r["conversation"] == recording["conversation"]]
    # A Responses stream encrypts an item twice, and either copy is accepted.
    twins = {
        final.replace("-", "+").replace("_", "/"): first.replace("-", "+").replace("_", "/")
        for expected in (each["expected"] for each in earlier)
        for final, first in zip(
            expected.get("signatures_in_final_event", []), expected["signatures"], strict=False
        )
    }
    wanted = {twins.get(signature, signature) for signature, _ in places_in(accepted)}

    assert wanted <= {signature for signature, _ in places_in(ours)}
    for signature, place in places_in(ours):
        assert (dialect, place) in accepted_places or signature not in wanted
    thoughts = {each["expected"]["reasoning"] for each in earlier} - {""}
    for thought in thoughts:
        # Some clients send it under two keys, not knowing which the server reads.
        places = {p for p, text in walk(accepted) if text == thought and REASONING_KEYS & {*p}}
        assert not places or places & {path for path, text in walk(ours) if text == thought}


@pytest.mark.parametrize("name", GOOD)
def test_a_replayed_turn_fits_the_official_sdks_types(name):
    provider = provider_of(GOOD[name])
    reply = ask(provider)
    body = sent(provider, user(), turn_of(reply), *map(result, reply.tool_calls), user())
    if GOOD[name]["dialect"] == "openai" and GOOD[name]["provider"] != "openai":
        # Other servers' reasoning fields are not in OpenAI's types. The test above holds those.
        history = user(), turn_of(reply), *map(result, reply.tool_calls), user()
        body = sent(provider, *history, reasoning_strategies=[])

    oracles.validate(
        GOOD[name]["dialect"], json.loads(json.dumps(body).replace("_REDACTED_", "AA"))
    )
