import sys
from enum import StrEnum
from threading import Thread
from typing import Literal

import pytest
from werkzeug.serving import make_server

from flask_solidloop import (
    CallContext,
    HttpServer,
    McpServer,
    StdioServer,
    Toolset,
    bearer_token,
)
from flask_solidloop.testing import script
from tests.admin.scene import KEY
from tests.admin.visitor import STAFF, Page

# A server on stdio that has no prompts, a malformed schema, and text that it cut within a pair.
PIPED = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "resources": {}}},
    "tools/list": {"tools": [{"name": "ping", "inputSchema": {"properties": []}}]},
    "tools/call": {"content": [{"type": "text", "text": "Pong.\\ud83d"}]},
    "resources/list": {"resources": [{"uri": "shop://policy", "name": "policy\\ud83d"}]},
    "resources/read": {"contents": [{"uri": "shop://policy", "text": "Thirty days."}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        known = results.get(request["method"])
        answer = {"result": known} if known else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


@pytest.fixture
def inspect(site, admin):
    """Runs a loop with that server. Returns the loop, and a function that posts to its page."""

    def connect(server, **options):
        agent = site.agent(mcps=[server])
        script(agent, "Done.")
        loop = site.run(agent, **options)
        path = f"/servers/{loop.mcp_sessions[0].id}"
        admin.page(path)
        return loop, lambda part, **form: Page(admin.act(f"{path}/{part}", **form).text).text

    return connect


@pytest.fixture(params=["in_process", "http", "stdio"])
def server(request, site):
    tools = Toolset("shop")
    tools.tool(lambda: "Pong.", name="ping")
    tools.resource("shop://policy")(lambda: "Thirty days.")
    if request.param == "in_process":
        yield McpServer("shop", tools)
    elif request.param == "stdio":
        yield StdioServer("shop", [sys.executable, "-c", PIPED])
    else:
        site.app.register_blueprint(tools.blueprint(auth=bearer_token(KEY)), url_prefix="/mcp")
        with make_server("127.0.0.1", 0, site.app, threaded=True) as web:
            Thread(target=web.serve_forever, args=[0.02]).start()
            yield HttpServer("shop", f"http://127.0.0.1:{web.port}/mcp", token=KEY)
            web.shutdown()


def test_it_browses_and_calls_on_any_transport_and_logs_who_did(inspect, server, admin):
    loop, ask = inspect(server)
    before = len(loop.events)
    assert ask("tools", name="ping").startswith("ok Pong.")
    assert "shop://policy" in ask("offers")
    assert ask("resources", uri=" shop://policy").startswith("ok Thirty days.")
    assert ask("prompts", name="missing").startswith("failed")

    logged = loop.events[before:]
    assert {event.by for event in logged} == {STAFF}
    assert {"tools/call ping", "resources/read", "prompts/get"} <= {e.label for e in logged}
    assert (len(loop.messages), loop.tool_calls) == (2, [])
    for event in logged:
        assert KEY not in admin.page(f"/events/{event.id}").html


def test_a_form_gives_a_tool_typed_arguments_and_the_loops_principal(site, admin, inspect):
    @site.tools.tool(requires_approval=True)
    def book(
        ctx: CallContext,
        seats: int,
        name: str,
        meal: Literal["fish", "rice"] | None = None,
        is_late: bool = False,
        bags: tuple[int, ...] = (),
    ):
        site.note(f"{ctx.principal.name}: {seats!r} {name!r} {meal} {is_late} {bags}")

    site.tools.prompt(lambda tone: f"Be {tone}.", name="style")
    loop, ask = inspect(site.tools, subject=site.add(site.Customer(name="Customer 1")))
    path = f"/servers/{loop.mcp_sessions[0].id}"
    assert {"fish", "rice", "true", "false"} < set(admin.page(path).values("value"))

    typed = {"seats": "2", "name": "007", "meal": "fish", "is_late": "true", "bags": "[1]"}
    ask("tools", name="book", **{f"field.{name}": text for name, text in typed.items()})
    ask("tools", name="book", json='{"seats": 1, "name": ""}', **{"field.seats": "9"})
    assert "seats" in ask("tools", name="book").partition("failed")[2]
    assert "Did you mean 'book'" in ask("tools", name="boook")
    status, text = admin.problem(f"{path}/tools", name="book", **{"field.bags": "[1,"})
    assert (status, text.startswith("bags must be JSON")) == (400, True)
    assert site.notes() == ["Customer 1: 1 '' None False ()", "Customer 1: 2 '007' fish True (1,)"]
    assert ask("prompts", name="style", **{"field.tone": "brief"}).startswith("ok Be brief.")


def test_a_form_takes_an_enum_and_numbers_as_a_browser_sends_them(site, admin, inspect):
    Size = StrEnum("Size", ["small", "large"])

    @site.tools.tool
    def pack(size: Size, spare: Size | None, kilos: float, count: int):
        return f"{size} {spare} {kilos} {count}"

    loop, ask = inspect(site.tools)
    assert "large" in admin.page(f"/servers/{loop.mcp_sessions[0].id}").values("value")
    typed = {"size": "large", "spare": "small", "kilos": ".5", "count": "007"}
    answer = ask("tools", name="pack", **{f"field.{name}": text for name, text in typed.items()})
    assert answer.startswith("ok large small 0.5 7")


def test_templates_are_listed_and_an_exception_has_its_traceback(site, inspect):
    @site.tools.resource("shop://orders/{number}")
    def order(number: int):
        return 10 // number

    site.tools.tool(lambda: {}["lost key"], name="broken")
    _, ask = inspect(site.tools)
    assert "order shop://orders/{number} template" in ask("offers")
    assert ask("resources", uri="shop://orders/5").startswith("ok 2")
    assert "10 // number" in ask("resources", uri="shop://orders/0")
    answer = ask("tools", name="broken")
    assert "KeyError: 'lost key'" in answer
    assert "test_inspector.py" in answer


def test_text_needs_no_quotes_where_a_type_allows_it(site, inspect):
    @site.tools.tool
    def note(text: str | None, code: str | int, count: int | None = None):
        return repr([text, code, count])

    schema = {"type": "object", "properties": {"text": {"type": ["string", "null"]}}}
    site.tools.tool(lambda text: repr(text), name="listed", input_schema=schema)
    _, ask = inspect(site.tools)
    typed = {"field.text": "12", "field.code": "A-7", "field.count": "007"}
    assert ask("tools", name="note", **typed).startswith("ok ['12', 'A-7', 7]")
    assert ask("tools", name="listed", **typed).startswith("ok '12'")
