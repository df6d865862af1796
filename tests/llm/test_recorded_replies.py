import random

import pytest

from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Finish
from flask_solidloop.llm.provider_errors import Fault
from tests.llm.asking import ask, failure
from tests.llm.recordings import RECORDINGS, needs_recordings, provider_of, signatures_in, splits_of

pytestmark = needs_recordings

REPLIES = [name for name, each in RECORDINGS.items() if "error" not in each["expected"]]
ERRORS = [name for name in RECORDINGS if name not in REPLIES]


def finish_of(expected):
    reason = expected["finish_reason"]
    blocked = reason in ("content_filter", "SAFETY", "MODEL_ARMOR") or "block_reason" in expected
    if blocked or "refusal" in expected:
        return Finish.REFUSED
    cut = reason in ("length", "max_tokens", "MAX_TOKENS", "incomplete")
    return Finish.LENGTH if cut else Finish.STOP


def heard_and_read(provider):
    heard = {"content": [], "reasoning": []}
    reply = ask(provider, on_text=lambda kind, text: heard[kind].append(text))
    return {kind: "".join(texts) for kind, texts in heard.items()}, reply


@pytest.mark.parametrize("name", REPLIES)
def test_a_reply_is_read_as_the_official_sdk_reads_it(name):
    expected = RECORDINGS[name]["expected"]
    if expected["content"].startswith("<think>"):  # The SDKs leave these tags in the text.
        thought, _, answer = expected["content"].removeprefix("<think>").partition("</think>")
        expected = expected | {"content": answer.lstrip(), "reasoning": thought}
    for pieces in splits_of(RECORDINGS[name]):
        heard, reply = heard_and_read(provider_of(RECORDINGS[name], pieces))

        assert (reply.content, reply.reasoning) == (expected["content"], expected["reasoning"])
        assert heard == {"content": reply.content, "reasoning": reply.reasoning}
        assert [text for _, text in signatures_in(reply.native)] == expected["signatures"]
        for call, wanted in zip(reply.tool_calls, expected["tool_calls"], strict=True):
            assert call.id
            assert call.id == (wanted["id"] or call.id)
            assert call.name == wanted["name"]
            assert parse_arguments(call.arguments) == wanted["arguments"]
        assert reply.finish is finish_of(expected)
        assert bool(reply.refusal) == (reply.finish is Finish.REFUSED)
        assert expected.get("refusal", "") in (reply.refusal or "")
        assert {key: getattr(reply.usage, key) for key in expected["usage"]} == expected["usage"]


def fault_of(name, status):
    if "_err_context" in name:
        return Fault.OVERFLOW
    passing = status in (429, 500) or name.startswith(("gpustack", "groq"))
    return Fault.TRANSIENT if passing else Fault.PERMANENT


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_is_sorted_and_keeps_the_providers_words(name):
    expected = RECORDINGS[name]["expected"]["error"]
    for pieces in splits_of(RECORDINGS[name]):
        error = failure(provider_of(RECORDINGS[name], pieces))

        assert expected["message"] in str(error)
        assert error.status == expected["status"]
        assert error.fault is fault_of(name, error.status)
        assert error.quirk is None


@pytest.mark.parametrize(
    ("name", "seconds"),
    [("gemini_err_quota_on_overflow.0", 48), ("azure_err_rate_limit_on_overflow.0", 1)],
)
def test_the_wait_that_a_provider_asks_for_is_found(name, seconds):
    assert failure(provider_of(RECORDINGS[name])).retry_after == seconds


@pytest.mark.parametrize("name", REPLIES)
def test_half_a_reply_is_never_taken_for_a_whole_one(name):
    body = RECORDINGS[name]["response"]["body"].encode()
    half = body[: random.Random(name).randrange(1, len(body) // 3)]

    assert failure(provider_of(RECORDINGS[name], [half])).fault is Fault.TRANSIENT
