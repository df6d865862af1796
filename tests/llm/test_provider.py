"""Addresses, params, prices, and the ways in which a turn can end."""

from datetime import timedelta
from decimal import Decimal

import httpx
import pytest

from flask_solidloop import ConfigurationError, Fault, Finish, Price, Provider, Reply, Usage
from tests.llm import oracles
from tests.llm.asking import (
    ask,
    each_dialect,
    failure,
    http_sent,
    refusal,
    scripted,
    sent,
    stream,
)
from tests.llm.recordings import walk

VERTEX = "https://aiplatform.googleapis.com/v1/projects/p/locations/global"
GENERATE = "models/m:streamGenerateContent?alt=sse"


@pytest.mark.parametrize(
    ("dialect", "base_url", "url"),
    [
        ("openai", "http://a.test", "http://a.test/v1/chat/completions"),
        ("openai", " http://a.test/v1/\n", "http://a.test/v1/chat/completions"),
        ("openai", "http://a.test/v1/chat/completions", "http://a.test/v1/chat/completions"),
        ("openai", "http://a.test/paas/v4?v=1", "http://a.test/paas/v4/chat/completions?v=1"),
        ("OpenAI-Responses", "http://a.test/v1/chat/completions", "http://a.test/v1/responses"),
        ("anthropic", "http://a.test/", "http://a.test/v1/messages"),
        ("anthropic", "http://a.test/api/v1", "http://a.test/api/v1/messages"),
        ("gemini", "http://a.test?v=1", f"http://a.test/v1beta/{GENERATE}&v=1"),
        ("gemini", VERTEX, f"{VERTEX}/publishers/google/{GENERATE}"),
    ],
)
def test_an_address_is_taken_as_people_write_it(dialect, base_url, url):
    assert http_sent(Provider("m", dialect=dialect, base_url=base_url)).url == url


@pytest.mark.parametrize(
    ("key", "header"), [("ya29.token", "authorization"), ("AIzaKey", "x-goog-api-key")]
)
def test_vertex_takes_a_token_or_a_key(key, header):
    request = http_sent(Provider("m", dialect="gemini", base_url=VERTEX, api_key=key))
    assert request.headers[header].endswith(key)


def test_params_join_ours_and_none_removes_one():
    thinking = {"type": "enabled", "budget_tokens": 20_000}
    params = {"thinking": thinking, "cache_control": None, "output_config": {"effort": "low"}}
    body = sent(Provider("m", dialect="anthropic", params=params), output_schema={"type": "object"})

    assert list(body) == ["model", "stream", "max_tokens", "output_config", "thinking", "messages"]
    assert body["max_tokens"] > 20_000
    assert list(body["output_config"]) == ["format", "effort"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dialect": "antropic"}, "Did you mean 'anthropic'"),
        ({"price": 2.5}, "takes Price"),
        ({"read_timeout": "60"}, "takes a number above 0"),
        ({"read_timeout": float("inf")}, "or None"),
        ({"context_window": True}, "takes a number above 0"),
        ({"stream": "false"}, "takes True or False"),
        ({"params": '{"seed": 1}'}, "takes a dict"),
        ({"headers": "x-team: a"}, "takes a dict"),
        ({"headers": {"x-équipe": "a"}}, "no header's name"),
        ({"transport": httpx.AsyncBaseTransport()}, "takes an httpx.BaseTransport"),
        ({"params": {"seed": object()}}, "params must be JSON"),
    ],
)
def test_a_mistake_is_named(options, words):
    with pytest.raises(ConfigurationError, match=words):
        sent(Provider("m", **options))


def test_a_timedelta_and_a_padded_header_are_taken():
    provider = Provider("m", read_timeout=timedelta(minutes=2), headers={" X-Team ": " a "})
    request = http_sent(provider)
    assert (request.extensions["timeout"]["read"], request.headers["x-team"]) == (120, "a")


@each_dialect
def test_each_message_has_its_tokens_cost_and_speed(site, scripted_agent, dialect):
    written = 0 if dialect == "gemini" else 200
    price = Price(input=2, output=10, cached="0.2", cache_write=2.5)
    reply = Reply("It has shipped.", usage=Usage(1000, 50, 300, written))
    agent, _ = scripted_agent(dialect, reply, provider=Provider("m", dialect=dialect, price=price))
    message = site.run(agent).messages[-1]

    counts = message.tokens_prompt, message.tokens_completion, message.tokens_cached
    assert (*counts, message.tokens_cache_write) == (1000, 50, 300, written)
    assert message.cost == Decimal("0.00206" if written else "0.00196")
    assert 0 < message.ttft < message.duration
    assert message.tps > 50 / message.duration


def test_a_price_is_looked_up_and_never_made_up():
    usage, known = Usage(1000, 100), Provider("claude-sonnet-4-5", dialect="anthropic")
    assert known.cost(usage) == Decimal("0.0045")
    assert known.window >= 200_000
    assert known.cost(None) is None
    assert Provider("home-made", base_url="http://local.test").cost(usage) is None


def test_more_cached_tokens_than_the_prompt_had_cost_no_more_than_the_prompt():
    assert Provider("m", price=Price(input=10, output=0, cached=1)).cost(
        Usage(100, 0, 150)
    ) == Decimal("0.0001")


@each_dialect
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("finish", Finish)
def test_a_scripted_reply_comes_back_as_it_was_written(dialect, streamed, finish):
    refused = "Not that." if finish is Finish.REFUSED else None
    written = Reply("One  two\n", "Let me see.", finish=finish, refusal=refused, usage=Usage(9, 4))
    read = ask(scripted(dialect, written, stream=streamed))

    for field in "content", "reasoning", "finish", "usage":
        assert getattr(read, field) == getattr(written, field)
    assert (refused or "") in (read.refusal or "")


@pytest.mark.parametrize(
    ("finish", "reason"), [(Finish.REFUSED, "refused"), (Finish.LENGTH, "truncated")]
)
def test_a_refusal_or_a_cut_is_not_an_empty_success(site, scripted_agent, finish, reason):
    loop = site.run(scripted_agent("gemini", Reply(finish=finish))[0])
    assert (loop.status, loop.reason, loop.output) == ("failed", reason, None)


def failed(code):
    error = {"code": code, "message": "Its words"}
    return stream({"type": "response.failed", "response": {"error": error, "output": []}})


def anthropic_error(kind):
    return stream({"type": "error", "error": {"type": kind, "message": "Its words"}})


@pytest.mark.parametrize(
    ("dialect", "answer", "fault"),
    [
        *[("openai", refusal("Its words", s), Fault.TRANSIENT) for s in (408, 409, 429, 500, 529)],
        *[("openai", refusal("Its words", s), Fault.PERMANENT) for s in (400, 402, 403, 422)],
        ("openai", refusal("Its words", 500, **{"x-should-retry": "false"}), Fault.PERMANENT),
        ("openai", refusal("Its words", 400, **{"x-should-retry": "true"}), Fault.TRANSIENT),
        ("anthropic", refusal("Its words", 413), Fault.OVERFLOW),
        ("anthropic", anthropic_error("rate_limit_error"), Fault.TRANSIENT),
        ("anthropic", anthropic_error("invalid_request_error"), Fault.PERMANENT),
        ("openai_responses", failed("server_error"), Fault.TRANSIENT),
        ("openai_responses", failed("rate_limit_exceeded"), Fault.TRANSIENT),
        ("openai_responses", failed("invalid_prompt"), Fault.PERMANENT),
        ("openai_responses", failed("context_length_exceeded"), Fault.OVERFLOW),
        ("gemini", stream({"error": {"code": 503, "message": "Its words"}}), Fault.TRANSIENT),
    ],
)
def test_errors_that_the_recordings_lack_are_sorted_too(dialect, answer, fault):
    error = failure(scripted(dialect, answer))
    assert error.fault is fault
    assert "Its words" in str(error)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "soon"}, None),
        ({"retry-after": "1.5", "retry-after-ms": "0"}, 1.5),
        ({"retry-after": "inf"}, None),
        ({"retry-after": "0"}, None),
    ],
)
def test_the_wait_that_a_header_asks_for(headers, seconds):
    assert failure(scripted("openai", refusal("Busy", 429, **headers))).retry_after == seconds


@each_dialect
@pytest.mark.parametrize("mistake", [{"speaker": "user"}, {"role": ["user"]}])
def test_the_sdks_types_would_catch_a_wrong_request(dialect, mistake):
    body = sent(Provider("m", dialect=dialect))
    oracles.validate(dialect, body)
    [message] = body[next(reversed(body))]
    message.update(mistake)
    with pytest.raises(ValueError, match="validation error"):
        oracles.validate(dialect, body)


@pytest.mark.parametrize("chosen", [{}, {"ttl": "1h"}, None])
def test_anthropics_cache_is_shared_for_the_tools_and_the_prompt(site, scripted_agent, chosen):
    provider = Provider("m", dialect="anthropic", params={"cache_control": chosen})
    agent, model = scripted_agent("anthropic", "Hi.", provider=provider, system_prompt="Be brief.")
    site.run(agent)
    marks = {path[0]: v for path, v in walk(model.requests[0]) if path[-1:] == ("cache_control",)}
    places = [] if chosen is None else ["cache_control", "system", "tools"]
    assert marks == {place: {"type": "ephemeral", **chosen} for place in places}
