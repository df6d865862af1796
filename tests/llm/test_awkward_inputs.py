"""Inputs that have broken other agent loops, each through a whole loop."""

import json

import httpx
import pytest

from flask_solidloop import Call, CallContext, Finish, Reply
from flask_solidloop.testing import call, run_jobs
from tests.harness.site import said
from tests.llm.asking import (
    call_delta,
    delta,
    each_dialect,
    follow_up,
    stream,
    through_retries,
)
from tests.llm.bodies import calls_in, history_in, results_in, texts_in

THINKING = [
    {"type": "message_start", "message": {"content": []}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking"}},
    {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "thinking_delta", "thinking": "Half a thought"},
    },
]


@each_dialect
def test_an_interrupted_call_has_its_error_before_the_users_next_words(
    site, scripted_agent, dialect
):
    @site.tools.tool
    def wait(ctx: CallContext) -> None:
        ctx.defer()

    agent, model = scripted_agent(dialect, call("wait"), "Fine.")
    loop = site.run(agent)
    site.commit(loop.stop())
    follow_up(site, loop, "Never mind.")

    [interrupted], texts = loop.tool_calls, texts_in(model.requests[1])
    [result_at] = [at for at, text in enumerate(texts) if interrupted.result in text]
    assert result_at < texts.index("Never mind.")
    assert "error" in json.dumps(history_in(model.requests[1])).lower()
    assert loop.output == "Fine."


@each_dialect
def test_what_postgresql_cannot_hold_is_replaced_and_the_rest_stays(site, scripted_agent, dialect):
    written, clean = "a\x00b \ud83d 😀 \\u0000", "a\ufffdb \ufffd 😀 \\u0000"

    @site.tools.tool
    def read() -> str:
        return written

    calls = [Call("", "read"), Call("", "echo", json.dumps({"text": written}))]
    agent, model = scripted_agent(dialect, Reply(written, written, calls), "Done.")
    loop = site.run(agent)

    assert [text for _, text in said(loop)] == ["Hello", clean, clean, clean, "Done."]
    assert (loop.messages[1].reasoning, site.notes()) == (clean, [clean])
    history = history_in(model.requests[1])
    assert [text for _, text in results_in(history)] == [clean, clean]
    assert [arguments for _, _, arguments in calls_in(history)] == [{}, {"text": clean}]
    assert not any("\x00" in text or "\ud83d" in text for text in texts_in(history))


def test_an_emoji_split_over_two_deltas_stays_whole(site, scripted_agent):
    agent, _ = scripted_agent(
        "openai", stream(delta(content="\ud83d"), delta("stop", content="\ude00"))
    )
    assert site.run(agent).output == "😀"


def test_a_raw_line_separator_in_a_delta_does_not_end_its_event(site, scripted_agent):
    text = "a\u2028b\u2029c\x85d"
    event = json.dumps(delta("stop", content=text), ensure_ascii=False)
    agent, _ = scripted_agent("openai", stream(f"data: {event}\n\n"))
    assert site.run(agent).output == text


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"id": "a"}, {"id": "b"}),
        ({}, {}),
        ({"index": 0, "id": "a"}, {"index": 0, "id": "b"}),
        ({"index": 0, "id": "a"}, {"index": 1, "id": "a"}),
        ({"index": 0, "id": ""}, {"index": 1, "id": ""}),
    ],
    ids=["no index", "no index or id", "one index", "one id", "empty ids"],
)
def test_two_calls_are_two_however_they_are_numbered(site, scripted_agent, first, second):
    calls = stream(
        call_delta("echo", '{"text":', **first),
        call_delta(None, '"one"}', **first),
        call_delta("echo", '{"text":"two"}', **second),
        delta("tool_calls"),
    )
    agent, model = scripted_agent("openai", calls, "Done.")
    assert site.run(agent).output == "Done."
    assert site.notes() == ["one", "two"]
    assert [text for _, text in results_in(history_in(model.requests[1]))] == ["one", "two"]


@each_dialect
def test_calls_that_share_an_id_all_run_and_differ_on_the_wire(site, scripted_agent, dialect):
    one, two, three = (Call("call_0", "echo", json.dumps({"text": n})) for n in "123")
    agent, model = scripted_agent(dialect, one, [two, three], "Done.")
    assert site.run(agent).output == "Done."

    results = dict(results_in(history_in(model.requests[2])))
    assert list(results.values()) == site.notes() == ["1", "2", "3"]


@each_dialect
def test_a_call_that_was_cut_off_does_not_run(site, scripted_agent, dialect):
    cut = Reply(tool_calls=[Call("", "echo", '{"text":"a')], finish=Finish.LENGTH)
    agent, model = scripted_agent(dialect, cut, "Sorry.")
    loop = site.run(agent)

    [made] = loop.tool_calls
    assert (made.is_error, site.notes(), loop.output) == (True, [], "Sorry.")
    assert "was not run" in made.result
    texts = texts_in(model.requests[1])
    assert '{"text":"a' not in texts
    assert [c[1:] for c in calls_in(history_in(model.requests[1]))] == [("echo", {})]


@pytest.mark.parametrize("later", [None, ""])
def test_a_later_delta_does_not_take_a_calls_name_away(site, scripted_agent, later):
    calls = stream(
        call_delta("echo", "", index=0, id="a"),
        call_delta(later, '{"text":"hi"}', index=0, id=later),
        delta("tool_calls"),
    )
    agent, _ = scripted_agent("openai", calls, "Done.")
    assert [(c.name, c.result) for c in site.run(agent).tool_calls] == [("echo", "hi")]


def test_a_nameless_call_fails_once_and_goes_back_with_a_name(site, scripted_agent):
    nameless = stream(call_delta(None, "{}", index=0, id="a"), delta("tool_calls"))
    agent, model = scripted_agent("openai", nameless, "Sorry.")
    loop = site.run(agent)

    [made] = loop.tool_calls
    assert (made.is_error, made.attempts, loop.output) == (True, 0, "Sorry.")
    assert "echo" in made.result
    assert list(calls_in(history_in(model.requests[1]))) == [("a", "unnamed", {})]


@each_dialect
def test_an_empty_answer_completes_and_is_left_out_afterwards(site, scripted_agent, dialect):
    agent, model = scripted_agent(dialect, call("echo", text="hi"), "", "Yes.")
    loop = site.run(agent)
    assert (loop.status, loop.output) == ("completed", "")
    follow_up(site, loop)

    history = history_in(model.requests[2])
    assert loop.output == "Yes."
    assert "" not in texts_in(history)
    assert len(history) == (3 if dialect == "anthropic" else 4)


def test_thinking_that_ends_before_its_signature_is_never_replayed(site, scripted_agent):
    again = Reply(reasoning="A whole thought", tool_calls=[call("echo")])
    agent, model = scripted_agent("anthropic", stream(*THINKING), again, "Done.")
    loop = through_retries(site, site.run(agent))

    assert (loop.output, loop.steps) == ("Done.", 2)
    assert model.requests[1] == model.requests[0]
    assert "A whole thought" in texts_in(model.requests[2])
    assert "Half a thought" not in texts_in(model.requests[2])


def test_an_overload_in_mid_stream_drops_the_partial_turn(site, scripted_agent):
    text = {"type": "content_block_start", "index": 1, "content_block": {"type": "text"}}
    begun = {
        "type": "content_block_delta",
        "index": 1,
        "delta": {"type": "text_delta", "text": "I"},
    }
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    broken = stream(*THINKING, text, begun, f"event: error\ndata: {json.dumps(error)}\n\n")
    agent, model = scripted_agent("anthropic", broken, "Here.")
    loop = through_retries(site, site.run(agent))

    assert said(loop) == [("user", "Hello"), ("assistant", "Here.")]
    dropped = site.all_messages(loop)[1]
    assert (dropped.status, dropped.text, dropped.error) == ("failed", "I", "Overloaded")
    assert model.requests[1] == model.requests[0]


@each_dialect
def test_a_worker_that_knows_nothing_of_a_loop_sends_the_same_bytes(site, scripted_agent, dialect):
    turn = Reply("So.", "Hm.", [Call("", "echo", '{"zz":1,"a":2}')])
    agent, model = scripted_agent(dialect, turn, httpx.Response(401), "Done.")
    loop = site.run(agent)
    site.runtime.history_cache.forget(loop.id)
    site.commit(loop.resume())
    run_jobs()

    first, remembered, read_again = (request.content for request in model.http_requests)
    assert read_again == remembered
    assert remembered.startswith(first.removesuffix(b"]}"))
    assert b'{"zz":1,"a":2}' in remembered.replace(b"\\", b"")
