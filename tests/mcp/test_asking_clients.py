"""A served toolset asks its client, and reports progress to it."""

import asyncio
import json
import sys
from contextlib import contextmanager
from datetime import date
from decimal import Decimal
from enum import Enum
from typing import Literal

import httpx
import httpx2
import pytest
import sqlalchemy as sa
from httpx_sse import connect_sse
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult
from pydantic import BaseModel, field_validator

from flask_solidloop import CallContext, Toolset, Unanswered
from flask_solidloop.mcp import protocol
from flask_solidloop.store.models import InboundCall
from flask_solidloop.web import mcp_signed_questions, mcp_streamed_questions
from tests.harness.waiting import until
from tests.mcp.host import SECRET
from tests.mcp.programs import Program

FORMS = {"elicitation": {}}


class Door(Enum):
    FRONT = "front"
    BACK = "back"


class Slot(BaseModel):
    day: date
    door: Door = Door.FRONT
    floors: list[Literal[1, 2]] = []
    tip: Decimal | None = None

    @field_validator("day")
    @classmethod
    def is_open(cls, day):
        assert day.weekday() < 6, "We rest on Sundays."
        return day


class Nested(BaseModel):
    slot: Slot


@pytest.fixture
def shop(host):
    host.app.secret_key = "only for tests"
    shop = Toolset("shop")
    shop.keys, shop.price = [], 5

    @shop.tool
    def move(ctx: CallContext, number: int = 1, timeout: float | None = None):
        shop.keys.append(ctx.idempotency_key)
        host.db.session.add(host.Note(text=f"moved {number}"))
        host.db.session.flush()
        ctx.progress("Looking")
        slot = ctx.ask("When?", Slot, timeout=timeout)
        agrees = ctx.ask(f"That costs {shop.price}. Go on?", bool)
        ctx.progress("Booking", done=1, total=2)
        return f"{slot.day} {slot.door.name} {slot.floors} {agrees}"

    @shop.tool
    def guess(ctx: CallContext):
        try:
            return ctx.ask("Which?", Literal[1, 2])
        except Unanswered:
            return "Any."

    @shop.tool
    def nested(ctx: CallContext):
        return ctx.ask("When?", Nested)

    host.mount(shop, auth=lambda token, request: token)
    return shop


def call(caller, name="move", after=None, arguments=None, declared=FORMS, **response):
    params = {"name": name, "arguments": arguments, "_meta": {protocol.CAPABILITIES_KEY: declared}}
    if after:
        [key] = after["inputRequests"]
        response = {"action": "accept"} | response
        params |= {"requestState": after["requestState"], "inputResponses": {key: response}}
    reply = caller.modern("tools/call", **params).json
    return reply.get("result") or reply["error"]


def asked(result):
    [request] = result["inputRequests"].values()
    return request["params"]


def text(result):
    return result["content"][0]["text"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_answers_and_sees_progress(host, shop, mode):
    url, questions, reports = f"{host.listen()}/mcp", [], []
    answers = [{"day": "2027-03-07"}, {"day": "2027-03-08", "floors": ["2"]}, {"answer": True}]

    async def answer(context, params):
        questions.append(params.message)
        assert host.notes() == []
        return ElicitResult(action="accept", content=answers.pop(0))

    async def report(progress, total, message):
        reports.append((progress, total, message))

    async def use():
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {SECRET}"}, timeout=60) as http,
            Client(
                streamable_http_client(url, http_client=http),
                mode=mode,
                elicitation_callback=answer,
            ) as client,
        ):
            return await client.call_tool("move", progress_callback=report)

    assert asyncio.run(use()).content[0].text == "2027-03-08 FRONT [2] True"
    assert (questions[0], questions[2]) == ("When?", "That costs 5. Go on?")
    assert "We rest on Sundays." in questions[1]
    assert (host.notes(), len(set(shop.keys))) == (["moved 1"], 1)
    assert reports[0] == (0, None, "Looking")
    if mode == "legacy":  # One token serves all the runs.
        assert [each[0] for each in reports] == sorted({each[0] for each in reports})
    else:
        assert reports[-1] == (1, 2, "Booking")
    until(lambda: not host.all(InboundCall))


def test_a_schema_has_only_plain_fields(host, shop):
    assert asked(call(host.caller()))["requestedSchema"] == {
        "type": "object",
        "properties": {
            "day": {"type": "string", "format": "date", "title": "Day"},
            "door": {"type": "string", "enum": ["front", "back"], "default": "front"},
            "floors": {
                "type": "array",
                "items": {"type": "string", "enum": ["1", "2"]},
                "default": [],
                "title": "Floors",
            },
            "tip": {"type": "string", "title": "Tip"},
        },
        "required": ["day"],
    }
    assert text(call(host.caller(), "nested")) == "nested failed with ConfigurationError."


def test_state_is_bound_to_its_principal_its_call_and_its_time(host, shop, monkeypatch):
    caller, day = host.caller(), {"day": "2027-03-08"}
    first = call(caller)
    forged = first | {"requestState": first["requestState"][:-30] + "A" * 30}
    refused = [
        call(host.caller(token="another"), after=first, content=day),
        call(caller, after=first, arguments={"number": 2}, content=day),
        call(caller, "guess", after=first, content=day),
        call(caller, after=forged, content=day),
        call(caller, after=first | {"requestState": [7]}, content=day),
    ]
    assert ([each["code"] for each in refused], len(shop.keys)) == ([-32602] * 5, 1)

    host.app.config.update(SECRET_KEY="the next", SECRET_KEY_FALLBACKS=[host.app.secret_key])
    assert "costs" in asked(call(caller, after=first, content=day))["message"]
    monkeypatch.setattr(mcp_signed_questions, "STATE_SECONDS", -1)
    assert call(caller, after=first, content=day)["code"] == -32602


def test_an_answer_counts_only_for_its_words_and_in_time(host, shop):
    caller = host.caller()
    second = call(caller, after=call(caller), content={"day": "2027-03-08"})
    shop.price = 9
    assert "costs 9" in asked(call(caller, after=second, content={"answer": True}))["message"]

    brief = {"timeout": 1e-9}
    late = call(caller, after=call(caller, arguments=brief), arguments=brief, content={})
    assert text(late) == "The user did not answer in time."
    assert host.notes() == []


def test_a_decline_or_a_client_that_cannot_be_asked_is_unanswered(host, shop):
    caller = host.caller()
    first = call(caller, "guess")
    assert text(call(caller, "guess", first, content={"answer": "2"})) == "2"
    assert text(call(caller, "guess", first, action="decline")) == "Any."
    for declared in {}, {"elicitation": {"url": {}}}:
        assert text(call(caller, "guess", declared=declared)) == "Any."

    refusal = caller.modern("tools/call", name="move")
    assert (refusal.status_code, refusal.json["error"]["code"]) == (400, -32021)
    assert "elicitation" in refusal.json["error"]["data"]["requiredCapabilities"]
    caller.initialize()
    assert "cannot be asked" in text(caller.legacy("tools/call", name="move").json["result"])
    assert host.notes() == []


def test_a_server_with_one_thread_does_not_wait(host, shop):
    caller = host.caller()
    caller.initialize(capabilities=FORMS)
    assert "too busy" in text(caller.legacy("tools/call", name="move").json["result"])


def test_a_web_page_gets_no_progress_since_it_needs_the_hosts_headers(host, shop):
    caller = host.caller()
    caller.headers["Accept"] = "application/json, text/event-stream"
    request = {"name": "move", "_meta": {"progressToken": 0}}
    streamed = caller.modern("tools/call", **request)
    assert (streamed.mimetype, streamed.text.count("data: ")) == ("text/event-stream", 2)
    assert caller.modern("tools/call", {"Origin": "http://localhost"}, **request).is_json
    assert caller.modern("tools/call", name="move").is_json


class Legacy:
    """A session in plain HTTP."""

    def __init__(self, url, token=SECRET):
        self.url, self.headers = url, {"Authorization": f"Bearer {token}"}
        params = {"protocolVersion": "2025-11-25", "capabilities": FORMS}
        opened = self.post(protocol.request("initialize", params))
        self.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]

    def post(self, message):
        return httpx.post(self.url, json=message, headers=self.headers, timeout=60)

    def answer(self, question, **content):
        reply = protocol.success(question, {"action": "accept", "content": content})
        assert self.post(reply).status_code == 202

    @contextmanager
    def calling(self, name, **arguments):
        self.call = protocol.request("tools/call", {"name": name, "arguments": arguments})
        with (
            httpx.Client(headers=self.headers, timeout=60) as http,
            connect_sse(http, "POST", self.url, json=self.call) as source,
        ):
            yield (json.loads(event.data) for event in source.iter_sse() if event.data)


def test_only_its_own_session_answers_a_question_and_only_once(host, shop):
    url = f"{host.listen()}/mcp"
    session, other = Legacy(url), Legacy(url, "another")
    with session.calling("move") as messages:
        question = next(messages)
        other.answer(question, day="2027-03-01")
        for day in "2027-03-08", "2027-03-09":
            session.answer(question, day=day)
        session.answer(next(messages), answer=False)
        [reply] = messages
    assert (reply["id"], text(reply["result"])) == (session.call["id"], "2027-03-08 FRONT [] False")
    assert len(shop.keys) == 3


@pytest.mark.parametrize("end", ["timeout", "cancel", "hang up"])
def test_a_late_answer_runs_nothing(host, shop, end):
    session = Legacy(f"{host.listen()}/mcp")
    with session.calling("move", timeout=0.01 if end == "timeout" else None) as messages:
        question = next(messages)
        if end == "timeout":
            cancelled, reply = messages
            assert cancelled["params"] == {"requestId": question["id"]}
            assert "in time" in text(reply["result"])
        elif end == "cancel":
            session.post(
                protocol.notification("notifications/cancelled", requestId=session.call["id"])
            )
            assert list(messages) == []
    with host.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        until(lambda: not connection.scalar(sa.select(InboundCall.id)))
    session.answer(question, day="2027-03-08")
    assert len(shop.keys) == 1
    until(lambda: not mcp_streamed_questions._streams)


@pytest.mark.slow
def test_another_process_takes_the_answer(host, solidloop_database):
    options = ["--threads=2", "--preload", "--no-control-socket", "--bind=127.0.0.1:{port}"]
    command = [sys.executable, "-m", "gunicorn", *options, "tests.mcp.app:app"]
    env = {"FLASK_SQLALCHEMY_DATABASE_URI": solidloop_database}
    with Program(*command, **env) as one, Program(*command, **env) as two:
        session = Legacy(f"{one.url}/mcp/asking")
        with session.calling("where") as messages:
            question = next(messages)
            again = session.post(protocol.request("tools/call", {"name": "where"}))
            assert "too busy" in text(again.json()["result"])
            session.url = f"{two.url}/mcp/asking"
            session.answer(question, answer="here")
            [reply] = messages
        assert text(reply["result"]) == f"here {two.process.pid}"
