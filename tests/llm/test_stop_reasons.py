"""Replies that look like answers and are not, and every reason for stopping in the three SDKs."""

from typing import get_args

import httpx
import pytest
from anthropic.types.beta import BetaStopReason
from google.genai.types import FinishReason
from openai.types.responses.response import IncompleteDetails
from openai.types.responses.response_error import ResponseError

from flask_solidloop import Provider, Reply
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.llm.asking import ask, delta, each_dialect, follow_up, scripted, stream, through_retries

ANSWER, RETRY, CONTINUE = "completed", "retry", "continued"


def outcome(site, dialect, *replies):
    """What becomes of a loop whose model gives these replies, and then an answer."""
    agent = site.agent(provider=Provider("m", dialect=dialect))
    script(agent, *replies, "More.")
    loop = site.run(agent)
    return loop.waiting_for or loop.reason or (CONTINUE if loop.output == "More." else ANSWER)


def anthropic(reason, *blocks):
    content = list(blocks) or [{"type": "text", "text": "Some text."}]
    usage = {"input_tokens": 10, "output_tokens": 5}
    return httpx.Response(200, json={"content": content, "stop_reason": reason, "usage": usage})


ANTHROPIC = {
    **dict.fromkeys(["end_turn", "stop_sequence", "tool_use"], ANSWER),
    **dict.fromkeys(["pause_turn", "compaction", "model_context_window_exceeded"], CONTINUE),
    **dict.fromkeys(["server_timeout", "schema_enforcement_failed"], RETRY),
    "max_tokens": "truncated",
    "refusal": "refused",
}


@pytest.mark.parametrize("reason", get_args(BetaStopReason))
def test_anthropics(make_site, reason):
    assert outcome(make_site(), "anthropic", anthropic(reason)) == ANTHROPIC[reason]


GEMINI = {
    **dict.fromkeys(["STOP"], ANSWER),
    **dict.fromkeys(["MAX_TOKENS", "CONTINUATION"], "truncated"),
    **dict.fromkeys(["OTHER", "IMAGE_OTHER", "NO_IMAGE", "FINISH_REASON_UNSPECIFIED"], RETRY),
    **dict.fromkeys(["MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE"], RETRY),
    **dict.fromkeys(["UNEXPECTED_TOOL_CALL", "TOO_MANY_TOOL_CALLS"], RETRY),
    "MISSING_THOUGHT_SIGNATURE": CONTINUE,
    "PUP_LIMITED_DISABLED": "provider_error",
}


def gemini(reason):
    candidate = {"content": {"parts": [{"text": "Some text."}]}, "finishReason": reason}
    return stream({"candidates": [candidate]})


@pytest.mark.parametrize("reason", [each.value for each in FinishReason])
def test_geminis(site, reason):
    assert outcome(site, "gemini", gemini(reason)) == GEMINI.get(reason, "refused")


def test_a_missing_signature_is_supplied_once(site, scripted_agent):
    missing = [gemini("MISSING_THOUGHT_SIGNATURE") for _ in range(2)]
    agent, model = scripted_agent("gemini", call("echo"), *missing)
    assert site.run(agent).reason == "provider_error"
    assert ["thoughtSignature" in str(body) for body in model.requests] == [False, False, True]


INCOMPLETE = {"max_output_tokens": "truncated", "content_filter": "refused", "steered": RETRY}
REASONS, _ = get_args(IncompleteDetails.model_fields["reason"].annotation)


@pytest.mark.parametrize("reason", get_args(REASONS))
def test_an_incomplete_responses(site, reason):
    body = {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": []}
    found = outcome(site, "openai_responses", httpx.Response(200, json=body))
    assert found == INCOMPLETE.get(reason, "provider_error")


FAILED = {
    **dict.fromkeys(["server_error", "rate_limit_exceeded", "vector_store_timeout"], RETRY),
    **dict.fromkeys(["bio_policy", "misalignment_policy_violation"], "refused"),
}


@pytest.mark.parametrize("code", get_args(ResponseError.model_fields["code"].annotation))
def test_a_failed_responses(site, code):
    response = {"error": {"code": code, "message": "No."}, "output": []}
    failure = stream({"type": "response.failed", "response": response})
    assert outcome(site, "openai_responses", failure) == FAILED.get(code, "provider_error")


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("stop", ANSWER),
        ("length", "truncated"),
        ("content_filter", "refused"),
        ("model_length", CONTINUE),
        ("MAX_TOKENS", "truncated"),
        ("refusal", "refused"),
        ("malformed_function_call", RETRY),
    ],
)
def test_chat_completions_and_what_gateways_pass_on(site, reason, expected):
    assert outcome(site, "openai", stream(delta(reason, content="Some text."))) == expected


def test_azures_content_filter_is_a_refusal(site):
    error = {"message": "The response was filtered.", "code": "content_filter", "param": "prompt"}
    assert outcome(site, "openai", httpx.Response(400, json={"error": error})) == "refused"


def test_a_background_response_is_not_requested_again(site):
    queued = {"id": "resp_1", "status": "queued", "background": True, "output": []}
    assert outcome(site, "openai_responses", httpx.Response(200, json=queued)) == "provider_error"


@pytest.mark.parametrize("reason", ["tool_calls", "function_call"])
def test_a_promised_call_that_is_missing_is_asked_for_again(site, reason):
    assert outcome(site, "openai", call("any"), stream(delta(reason))) == RETRY


@each_dialect
@pytest.mark.parametrize("reply", ["", " \n", Reply(reasoning="Hm."), "<think>Hm.</think>"])
def test_an_empty_reply_to_a_user_is_asked_for_again(site, scripted_agent, dialect, reply):
    loop = through_retries(site, site.run(scripted_agent(dialect, reply, "Hello.")[0]))
    assert [message.text for message in loop.messages[1:]] == ["Hello."]


def test_a_call_that_failed_its_schema_does_not_run_and_is_billed(site, scripted_agent):
    use = {"type": "tool_use", "id": "a", "name": "echo", "input": {"text": "paid"}}
    loop = site.run(scripted_agent("anthropic", anthropic("schema_enforcement_failed", use))[0])
    assert (loop.waiting_for, site.notes(), loop.tokens_total) == (RETRY, [], 15)


def test_a_paused_turn_goes_back_as_it_came(make_site):
    site = make_site()
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    agent = site.agent(provider=Provider("m", dialect="anthropic"))
    model = script(agent, anthropic("pause_turn", search), "Found.")
    assert site.run(agent).output == "Found."
    assert model.requests[1]["messages"][-1] == {"role": "assistant", "content": [search]}


def test_a_paused_turn_that_a_user_interrupts_goes_back_without_its_open_search(site):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    agent = site.agent(provider=Provider("m", dialect="anthropic"))
    loop = site.start(agent)
    loop_id = loop.id

    def pause(body):
        site.elsewhere(loop_id, lambda loop: loop.send("Never mind."))
        return anthropic("pause_turn", search)

    model = script(agent, pause, "Fine.")
    run_jobs()
    assert (loop.output, "srvtoolu_1" in str(model.requests[1])) == ("Fine.", False)


THOUGHTFUL = "<think>\nShe may be lying. 1 < 2\n</think>\n\nA <think> tag."


@each_dialect
def test_think_tags_hold_reasoning_which_goes_back_as_it_came(site, scripted_agent, dialect):
    agent, model = scripted_agent(dialect, THOUGHTFUL, "Yes.")
    loop = site.run(agent)
    assert loop.output == "A <think> tag."
    assert loop.messages[1].reasoning == "\nShe may be lying. 1 < 2\n"
    follow_up(site, loop)
    assert repr(THOUGHTFUL) in str(model.requests[1])


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_think_tags_never_reach_the_text_of_a_stream(size):
    text = f"\n{THOUGHTFUL}"
    pieces = [delta(content=text[at : at + size]) for at in range(0, len(text), size)]
    heard = {"content": [], "reasoning": []}
    provider = scripted("openai", stream(*pieces, delta("stop")))
    reply = ask(provider, on_text=lambda kind, text: heard[kind].append(text))
    assert "".join(heard["content"]) == reply.content == "A <think> tag."
    assert "".join(heard["reasoning"]) == reply.reasoning


def test_a_customer_who_watches_the_turn_sees_no_thoughts(site, model):
    model.says(["<thi", "nk>She may be lying.</th", "ink>Hello", gate := Gate(), "."])
    site.worker()
    loop, shown = site.start(site.agent(provider=model.provider())), []
    for update in loop.stream():
        if update.event in ("text", "reset"):
            shown.append(update.data.get("text"))
            gate.open()
    assert (shown, loop.output) == (["Hello", "."], "Hello.")


def test_reasoning_whose_opening_tag_was_in_the_prompt_is_reasoning(site, scripted_agent):
    assert site.run(scripted_agent("openai", "Hm.\n</think>\n\nHello.")[0]).output == "Hello."
