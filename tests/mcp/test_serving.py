"""A toolset's blueprint: the protocol's rules, transactions and the wire log."""

import io
import json

import pytest
from flask import Blueprint
from flask_wtf import CSRFProtect

from flask_solidloop import CallContext, Event, ToolError, Toolset, bearer_token
from flask_solidloop.mcp import protocol
from flask_solidloop.web.mcp_request import MAX_BODY_BYTES
from tests.mcp.host import SECRET


@pytest.fixture
def shop(host):
    shop = Toolset("shop", version="1.2.3", instructions="Be careful.")

    def note(text: str, then: str = "return"):
        host.db.session.add(host.Note(text=text))
        if "commit" in then:
            host.db.session.commit()
        if "raise" in then:
            raise ToolError("No.")

    shop.tool(note)
    shop.tool(note, name="atomic_note", atomic=True)
    return shop


def outcome(response):
    return response.status_code, protocol.member(response.json, "error").get("code")


def test_discovery_introduces_the_toolset(host, shop):
    assert host.mount(shop).modern("server/discover").json["result"] == {
        "resultType": "complete",
        "ttlMs": 0,
        "cacheScope": "private",
        "supportedVersions": ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"],
        "capabilities": {"tools": {}, "prompts": {}, "resources": {}, "completions": {}},
        "instructions": "Be careful.",
        "_meta": {protocol.SERVER_INFO_KEY: {"name": "shop", "version": "1.2.3"}},
    }


def test_it_answers_at_its_path_without_a_redirect(host, shop):
    outer = Blueprint("api", __name__, url_prefix="/api")
    outer.register_blueprint(shop.blueprint(auth=bearer_token(SECRET)), url_prefix="/<tenant>")
    host.app.register_blueprint(outer)
    host.mount(shop, "/mcp/shop")
    host.mount(Toolset("slashed"), "/slashed/")
    for path in ["/mcp/shop", "/mcp/shop/", "/slashed", "/slashed/", "/api/acme"]:
        assert host.caller(path).modern("tools/list").status_code == 200, path
    assert host.caller("/mcp").modern("tools/list").status_code == 404


def test_requests_that_break_the_rules_get_the_protocols_errors(host, shop):
    caller = host.mount(shop)
    post, modern, version = caller.post, caller.modern, protocol.VERSION_KEY
    as_json = {"content_type": "application/json"}
    future = {"mcp-protocol-version": "2099-01-01"}
    for response, expected in [
        (post(data="{", **as_json), (400, -32700)),
        (post(data="{}", content_type="text/plain"), (415, -32600)),
        (post({"id": 1, "method": "ping"}), (400, -32600)),
        (post({"jsonrpc": "2.0", "id": None, "method": "ping"}), (400, -32600)),
        (caller.client.get("/mcp", headers=caller.headers), (405, -32600)),
        (modern("ping"), (404, -32601)),
        (modern("tools/call", name="missing"), (200, -32602)),
        (modern("prompts/get", name="missing"), (200, -32602)),
        (modern("tools/list", _meta={protocol.CAPABILITIES_KEY: None}), (400, -32602)),
        (modern("tools/list", {"mcp-method": "prompts/list"}), (400, -32020)),
        (modern("tools/list", {"mcp-protocol-version": None}), (400, -32020)),
        (modern("tools/call", {"mcp-name": "other"}, name="note"), (400, -32020)),
        (modern("tools/call", {"mcp-name": "=?base64?bm90ZQ==?="}, name="note"), (200, None)),
        (modern("tools/list", future, _meta={version: "2099-01-01"}), (400, -32022)),
        (modern("tools/list", _meta={protocol.IDEMPOTENCY_KEY: 7}), (400, -32602)),
    ]:
        assert outcome(response) == expected, response.text


class Unread(io.BytesIO):
    def read(self, *_):
        pytest.fail("the body was read")

    readinto = read


def test_a_body_past_a_limit_is_refused_at_once(host, shop):
    post = host.mount(shop).post
    large = {"wsgi.input": Unread(), "CONTENT_LENGTH": str(2 * MAX_BODY_BYTES)}
    assert post(environ_overrides=large, content_type="application/json").status_code == 413

    deep = post(data="[" * 1_000_000, content_type="application/json")
    assert outcome(deep) == (400, -32700)
    assert "recursion limit exceeded at line 1 column 202" in deep.text


def test_the_hosts_own_limit_holds_for_a_chunked_body_too(host, shop):
    host.app.config["MAX_CONTENT_LENGTH"] = 1000
    body = io.BytesIO(b" " * 100_000)
    chunked = {"wsgi.input": body, "wsgi.input_terminated": True, "CONTENT_LENGTH": ""}
    response = host.mount(shop).post(environ_overrides=chunked, content_type="application/json")
    assert (response.status_code, body.tell()) == (413, 1001)
    assert "1,000 bytes" in response.text


@pytest.mark.parametrize(
    ("tool", "then", "kept"),
    [
        ("note", "return", ["a"]),
        ("note", "raise", []),
        ("note", "commit, raise", ["a"]),
        ("atomic_note", "commit", ["a"]),
        ("atomic_note", "commit, raise", []),
    ],
)
def test_a_tools_writes_commit_on_success(host, shop, tool, then, kept):
    result = host.mount(shop).call(tool, text="a", then=then)
    assert (result["isError"], host.notes()) == ("raise" in then, kept)
    assert len(host.all(Event)) == 1


def test_a_write_that_the_database_refuses_is_an_error_result(host, shop):
    caller = host.mount(shop)
    caller.call("note", text="a")
    result = caller.call("note", text="a")
    assert result["isError"]
    assert result["content"][0]["text"] == "note failed with IntegrityError."
    assert "duplicate key" in host.all(Event)[1].error


def test_a_tool_that_needs_a_loop_is_not_offered(host):
    shop = Toolset("shop")
    shop.tool(lambda: 1, name="refund", requires_approval=True)
    shop.tool(lambda: 1, name="maybe", requires_approval=lambda arguments, ctx: False)
    shop.tool(lambda: 1, name="later", needs_loop=True)
    caller = host.mount(shop)
    assert caller.modern("tools/list").json["result"]["tools"] == []
    for name in ["refund", "maybe", "later"]:
        assert outcome(caller.modern("tools/call", name=name)) == (200, -32602)


def test_a_tool_that_defers_is_undone_and_says_why(host, shop):
    @shop.tool
    def later(ctx: CallContext):
        host.db.session.add(host.Note(text="a"))
        ctx.defer()

    assert "Only an agent's loop" in host.mount(shop).call("later")["content"][0]["text"]
    assert host.notes() == []


def test_a_tool_gets_the_principal_and_no_loop(host, shop):
    @shop.tool
    async def context(ctx: CallContext):
        assert host.db.session.query(host.Note).count() == 0
        return [ctx.principal, ctx.agent, ctx.loop, ctx.tool_call]

    result = host.mount(shop).call("context")
    assert json.loads(result["content"][0]["text"]) == ["bearer_token", None, None, None]


def test_each_request_is_logged_without_its_token(host, shop):
    caller = host.mount(shop)
    caller.headers["Cookie"] = "session=private"
    response = caller.modern("tools/call", name="note", arguments={"text": SECRET})
    [event] = host.all(Event)
    assert (event.label, event.url) == ("tools/call note", "mcp://shop/note")
    assert (event.by, event.status_code, event.response) == ("bearer_token", 200, response.text)
    assert json.loads(event.request)["params"]["arguments"] == {"text": "[redacted]"}
    assert event.request_headers["authorization"] == "[redacted]"
    assert "cookie" not in event.request_headers


def test_it_is_exempt_from_csrf_protection_that_is_added_later(host, shop):
    caller = host.mount(shop)
    host.app.secret_key = "only for tests"
    CSRFProtect(host.app)
    host.app.post("/form")(lambda: "")
    assert caller.modern("tools/list").status_code == 200
    assert caller.client.post("/form").status_code == 400


def test_a_lost_database_asks_for_a_retry_only_if_nothing_ran(host, shop):
    def lose_connection():
        host.db.session.execute(host.db.text("SELECT pg_terminate_backend(pg_backend_pid())"))

    shop.tool(lambda: host.db.session.connection().connection.driver_connection.close(), name="cut")
    early = host.mount(Toolset("early"), "/early", auth=lambda token, request: lose_connection())
    late = host.mount(shop)
    response = early.modern("tools/list")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
    assert late.modern("tools/call", name="cut").status_code == 500
    assert late.modern("tools/list").status_code == 200


def test_an_idempotency_key_belongs_to_the_caller_who_sent_it(host):
    toolset = Toolset("shop")

    @toolset.tool
    def pay(ctx: CallContext):
        return ctx.idempotency_key

    def key_of(token, key):
        meta = {protocol.IDEMPOTENCY_KEY: key}
        reply = host.caller(token=token).modern("tools/call", name="pay", _meta=meta)
        return reply.json["result"]["content"][0]["text"]

    host.mount(toolset, auth=lambda token, request: token)
    assert key_of("ann", "invoice-1") == key_of("ann", "invoice-1")
    assert len({key_of(who, f"invoice-{n}") for who in ("ann", "bob") for n in (1, 2)}) == 4


def test_a_request_with_a_null_id_is_invalid_and_does_not_run(host):
    toolset, ran = Toolset("shop"), []
    toolset.tool(lambda: ran.append(1), name="pay")
    caller = host.mount(toolset)
    caller.initialize()
    response = caller.post(protocol.request("tools/call", {"name": "pay"}) | {"id": None})
    assert (response.status_code, response.json["error"]["code"], ran) == (400, -32600, [])


def test_an_unsupported_version_is_answered_with_every_supported_one(host):
    caller, header = host.mount(Toolset("shop")), {"mcp-protocol-version": "2099-01-01"}
    supported = ["2026-07-28", "2025-11-25", "2025-06-18", "2025-03-26"]
    for response in (
        caller.modern("tools/list", header, _meta={protocol.VERSION_KEY: "2099-01-01"}),
        caller.post(protocol.request("tools/list", {}), header),
    ):
        assert (response.status_code, response.json["error"]["code"]) == (400, -32022)
        assert response.json["error"]["data"] == {"supported": supported, "requested": "2099-01-01"}
