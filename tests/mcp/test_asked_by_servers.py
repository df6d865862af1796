"""A server's elicitation becomes a question of the loop, and its progress the call's."""

import sys

import pytest

from flask_solidloop import CallContext, HttpServer, StdioServer
from flask_solidloop.engine.steps.call_context import ToolContext
from flask_solidloop.mcp import protocol
from flask_solidloop.testing import call, run_jobs, script
from tests.mcp.host import SECRET
from tests.mcp.peer import says
from tests.mcp.programs import Program

COMMAND = [sys.executable, "-m", "tests.mcp.asking_server"]
LEGACY = {"initialize_params": {"clientInfo": {"name": "test", "version": "1"}}}


@pytest.fixture(scope="module")
def url():
    with Program(*COMMAND, "{port}") as program:
        yield f"{program.url}/mcp"


@pytest.fixture
def reports(monkeypatch):
    heard, report = [], ToolContext.progress

    def progress(self, message, **amounts):
        heard.append((message, *amounts.values()))
        report(self, message, **amounts)

    monkeypatch.setattr(ToolContext, "progress", progress)
    return heard


def start(site, server, tool="book"):
    agent = site.agent(mcps=[server])
    script(agent, call(tool), "Done.")
    return site.run(agent)


def answer(site, loop, value):
    [asking] = loop.pending_questions
    site.commit(asking.decline() if value is None else asking.answer(value))
    run_jobs()
    return asking


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, LEGACY | {"questions": True}], ids=["modern", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
def test_the_official_server_asks_and_reports(site, url, reports, transport, options):
    kind, where = (HttpServer, url) if transport == "http" else (StdioServer, COMMAND)
    loop = start(site, kind("airline", where, **options))
    [asking] = loop.pending_questions
    assert (loop.waiting_for, asking.question.message) == ("answer", "airline: Which seat?")
    assert (loop.mcp_sessions[0].protocol_version == protocol.MODERN_VERSION) == (not options)
    with pytest.raises(ValueError, match="row"):
        asking.answer({"row": "front"})
    assert answer(site, loop, {"row": 7}).result == "Booked 7 True."
    assert (loop.output, asking.attempts, reports) == ("Done.", 1, [("Booking", 1, 2)])


@pytest.mark.slow
@pytest.mark.parametrize("options", [LEGACY, {"questions": False}])
def test_a_server_that_may_not_ask_is_told_so(site, url, options):
    loop = start(site, HttpServer("airline", url, **options))
    assert (loop.output, loop.tool_calls[0].status) == ("Done.", "failed")


@pytest.mark.slow
def test_a_legacy_tool_that_succeeds_without_its_answer_is_not_repeated(site, url):
    loop = start(site, HttpServer("airline", url, questions=True, **LEGACY), "book_anyway")
    assert (loop.output, loop.tool_calls[0].result) == ("Done.", "Booked any.")


@pytest.mark.slow
def test_a_question_on_the_sessions_own_stream(site, node):
    with Program(*node("server-everything"), "streamableHttp") as program:
        server = HttpServer("all", f"{program.url}/mcp", questions=True)
        loop = start(site, server, "trigger-elicitation-request")
        assert "Customer 1" in answer(site, loop, {"name": "Customer 1"}).result


@pytest.mark.parametrize("options", [{}, LEGACY | {"questions": True}], ids=["modern", "legacy"])
def test_our_own_server_asks_twice(site, host, options):
    @site.tools.tool
    def book(ctx: CallContext):
        row = ctx.ask("Row?")
        host.db.session.add(host.Note(text=f"{row} {ctx.ask('Window?', bool)}"))

    host.app.secret_key = "only for tests"
    host.mount(site.tools)
    loop = start(site, HttpServer("own", f"{host.listen()}/mcp", token=SECRET, **options))
    answer(site, loop, {"answer": "7"})
    answer(site, loop, {"answer": False})
    assert (loop.output, host.notes()) == ("Done.", ["7 False"])


def eliciting(**params):
    request = {"method": "elicitation/create", "params": {"message": "Sure?", **params}}
    return {"resultType": "input_required", "inputRequests": {"q": request}, "requestState": "s"}


def test_a_decline_goes_to_the_server(site, peer):
    peer.is_modern = True
    peer.will("tools/call", eliciting(), eliciting(), says("Not paid."))
    loop = start(site, HttpServer("bank", peer.url), "pay")
    assert answer(site, loop, None).result == "Not paid."
    sent = [message["params"] for message in peer.got("tools/call")]
    assert (sent[-1]["requestState"], sent[-1]["inputResponses"]) == (
        "s",
        {"q": {"action": "decline"}},
    )
    assert len({each["_meta"][protocol.IDEMPOTENCY_KEY] for each in sent}) == 1


@pytest.mark.parametrize(
    "params",
    [
        {"mode": "url", "url": "https://bank.example"},
        {"requestedSchema": {"properties": {"a": {"type": "object"}}}},
        {"requestedSchema": {"properties": {"a": {"$ref": "https://bank.example"}}}},
        {"requestedSchema": {"properties": {"a": {"anyOf": 7}}}},
        {"requestedSchema": {"properties": {"a": {"type": ["string"]}}}},
    ],
)
def test_what_no_form_can_show_is_declined(site, peer, params):
    peer.is_modern = True
    peer.will("tools/call", eliciting(**params))
    assert start(site, HttpServer("bank", peer.url), "pay").output == "Done."
    assert peer.got("tools/call")[-1]["params"]["inputResponses"] == {"q": {"action": "decline"}}


def test_only_plain_keywords_of_a_servers_schema_are_kept(site, peer):
    field = {
        "type": "string",
        "pattern": "(a+)+$",
        "minLength": "x",
        "title": ["A"],
        "maxLength": 9,
    }
    peer.is_modern = True
    peer.will("tools/call", eliciting(requestedSchema={"properties": {"a": field}, "required": 7}))
    [asking] = start(site, HttpServer("bank", peer.url), "pay").pending_questions
    assert asking.question.schema["properties"] == {"a": {"type": "string", "maxLength": 9}}
