"""One exchange at a time, with no loop around it."""

import json
from contextlib import closing

import httpx
import pytest

from flask_solidloop.llm.chat import ChatMessage, ModelRequest, ToolSpec
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import ProviderError
from flask_solidloop.testing import Script, run_jobs, skip_time

DIALECTS = ["openai", "openai_responses", "anthropic", "gemini"]
HISTORY = {
    "openai": "messages",
    "openai_responses": "input",
    "anthropic": "messages",
    "gemini": "contents",
}

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def user(content="Hi"):
    return ChatMessage("user", content)


def turn_of(reply):
    """The message that a loop would read back from its store."""
    native = json.loads(json.dumps(reply.native))
    content = [reply.content, *reply.files] if reply.files else reply.content
    turn = ChatMessage("assistant", content, reply.reasoning, tuple(reply.tool_calls), native)
    turn.provider_calls, turn.citations = tuple(reply.provider_calls), tuple(reply.citations)
    return turn


def result(call, content="ok", is_error=False):
    return ChatMessage("tool", content, answers=call, is_error=is_error)


def tool(name, **properties):
    return ToolSpec(name, f"Runs {name}.", {"type": "object", "properties": properties})


def ask(provider, *messages, on_text=None, transport=None, **fields):
    fields = {"params": provider.params, "headers": provider.headers, **fields}
    request = ModelRequest(messages=list(messages or [user()]), **fields)
    with closing(Exchange(provider, request, transport)) as exchange:
        exchange.open()
        return exchange.read(on_text)


def failure(provider, *messages, **fields):
    with pytest.raises(ProviderError) as caught:
        ask(provider, *messages, **fields)
    return caught.value


def scripted(dialect, *replies, **settings):
    return Provider("m", dialect=dialect, transport=Script(*replies), **settings)


def http_sent(provider, *messages, **fields):
    script = Script("ok")
    ask(provider, *messages, transport=script, **fields)
    return script.http_requests[0]


def sent(provider, *messages, **fields):
    return json.loads(http_sent(provider, *messages, **fields).content)


def frames(*events):
    return "".join(
        event if isinstance(event, str) else f"data: {json.dumps(event)}\n\n" for event in events
    ).encode()


def stream(*events):
    headers = {"content-type": "text/event-stream"}
    return httpx.Response(200, headers=headers, content=frames(*events))


def delta(finish=None, **fields):
    """A chunk of a chat completion."""
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def call_delta(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def refusal(words, status=400, **headers):
    return httpx.Response(status, headers=headers, json={"error": {"message": words}})


def through_retries(site, loop):
    """Runs the loop's jobs, without the waits between them."""
    while site.fresh(loop).waiting_for == "retry":
        skip_time(3600)
        run_jobs()
    return loop


def follow_up(site, loop, content="And then?"):
    site.commit(loop.send(content))
    run_jobs()
