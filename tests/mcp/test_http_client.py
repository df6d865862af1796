"""Our client, against what real servers have been seen to do."""

import json

import pytest
from flask import redirect

from flask_solidloop import (
    CallContext,
    HttpServer,
    Image,
    McpError,
    McpInterrupted,
    McpTimeout,
    McpUnavailable,
)
from flask_solidloop.mcp import http, protocol
from flask_solidloop.mcp.client import MAX_ROUNDS, Client
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.results import result_content
from flask_solidloop.mcp.servers import as_server
from tests.mcp.host import listening
from tests.mcp.peer import Peer, hang_up, says, stay_silent, stream, tool

PAY = OfferedTool("pay", "pay")


def client_of(url, log=None, **options):
    ctx = CallContext(principal="ada", idempotency_key="key-1")
    return Client(
        as_server(HttpServer("bank", url, **options)), ctx, ([] if log is None else log).append
    )


def pay(client):
    return result_content(client.call_tool(PAY, {}))


@pytest.mark.parametrize(
    "refusal",
    [
        (protocol.failure({"id": "server-error"}, -32600, "Missing session ID"), 400),
        (protocol.failure(None, -32000, "Not initialized"), 400),
        lambda message: (protocol.failure(message, -32601, "No such method"), 200),
        lambda message: stream(protocol.failure(message, -32602, "Invalid request")),
        ("<h1>Not found</h1>", 404),
        ("<h1>Oops</h1>", 500),
        (protocol.failure(None, -32603, "Unknown method"), 500),
        hang_up,
        {},
    ],
)
def test_a_server_that_refuses_the_probe_is_legacy(peer, refusal):
    peer.will("server/discover", refusal)
    assert pay(client_of(peer.url)) == "Done in s1."
    methods = ["server/discover", "initialize", "notifications/initialized", "tools/call"]
    assert [message["method"] for message in peer.heard] == methods
    assert peer.headers[-1]["mcp-protocol-version"] == "2025-06-18"


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (("", 401), McpError),
        (("", 403), McpError),
        (("", 429), McpUnavailable),
        (("", 502), McpUnavailable),
        (hang_up, McpUnavailable),
    ],
)
def test_other_faults_say_nothing_of_the_era(peer, answer, fault):
    peer.will("server/discover", answer)
    peer.will("initialize", ("", 400))
    client = client_of(peer.url)
    with pytest.raises(fault, match="MCP server 'bank'"):
        client.connect()
    assert (client.state, peer.got("tools/list")) == (None, [])


def test_a_modern_call_repeats_itself_in_headers_and_carries_its_key(peer):
    peer.is_modern = True
    region = {"type": "string", "x-mcp-header": "Region"}
    peer.tools = [
        tool("pay", inputSchema={"properties": {"region": region}}),
        tool("unfit", inputSchema={"properties": {"a": region, "b": region}}),
    ]
    client = client_of(peer.url)
    [offered] = client.server.offer(client.list_tools())
    client.call_tool(offered, {"region": "Köln"})
    sent = peer.headers[-1]
    assert (sent["mcp-method"], sent["mcp-name"]) == ("tools/call", "pay")
    assert sent["mcp-param-region"] == "=?base64?S8O2bG4=?="
    assert protocol.meta_of(peer.heard[-1])["dev.solidloop/idempotencyKey"] == "key-1"


def test_input_required_is_retried_with_its_state_within_a_bound(peer, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    peer.is_modern = True
    not_yet = {"resultType": "input_required", "requestState": "opaque"}
    peer.will("tools/call", not_yet, says("Paid."), *[not_yet] * MAX_ROUNDS)
    assert pay(client_of(peer.url)) == "Paid."
    assert [m["params"].get("requestState") for m in peer.got("tools/call")] == [None, "opaque"]
    with pytest.raises(McpError, match="no result after 10 rounds"):
        pay(client_of(peer.url))


def test_a_stream_is_read_past_everything_that_is_not_the_reply(peer):
    def noisy(message):
        reply = json.dumps(protocol.success(message, says("a\u2028b")), ensure_ascii=False)
        return stream(
            ": a comment\n\nid: 1\ndata:\n\ndata: not JSON\n\n",
            protocol.notification("notifications/progress", progress=1),
            {"jsonrpc": "2.0", "id": 0, "method": "ping"},
            {"jsonrpc": "2.0", "id": message["id"], "method": "sampling/createMessage"},
            protocol.success(protocol.request("tools/call", {}), says("Another worker's.")),
            f"event: message\r\ndata: {reply[:20]}",
            f"{reply[20:]}\r\n\r\n",
        )

    peer.will("tools/call", noisy)
    assert pay(client_of(peer.url)) == "a\u2028b"
    pong, refusal = peer.got(None)
    assert (pong["id"], pong["result"], refusal["error"]["code"]) == (0, {}, -32601)


def test_a_closed_stream_is_resumed_and_the_call_is_not_sent_again(peer):
    peer.will("tools/call", lambda message: stream("id: 7\nretry: 10\ndata:\n\n"))
    peer.will("GET", lambda _: stream(protocol.success(peer.got("tools/call")[0], says("Paid."))))
    assert pay(client_of(peer.url)) == "Paid."
    assert (peer.headers[-1]["last-event-id"], len(peer.got("tools/call"))) == ("7", 1)


@pytest.mark.parametrize("status", [400, 404])
def test_a_dead_session_is_opened_again_once(peer, status):
    client = client_of(peer.url, stateless=True)
    peer.will("ping", *[("", status)] * 2)
    peer.will("tools/call", ("", status))
    assert (pay(client), client.state.session_id) == ("Done in s2.", "s2")
    peer.will("tools/call", ("", status), ("", status))
    with pytest.raises(McpError, match=f"HTTP {status}"):
        pay(client)
    assert len(peer.got("initialize")) == 3


def test_a_server_may_change_its_era_under_us(peer):
    client = client_of(peer.url)
    peer.is_modern = True
    pay(client)
    peer.is_modern = False
    assert (pay(client), client.state.era) == ("Done in s1.", "legacy")


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (hang_up, McpInterrupted),
        (("", 502), McpInterrupted),
        (("<html>", 200), McpInterrupted),
        (lambda message: stream(": nothing\n\n"), McpInterrupted),
        (lambda message: stream("id: 1\nretry: 10\ndata:\n\n"), McpInterrupted),
        (("", 503), McpInterrupted),
        (("", 408), McpInterrupted),
        (("", 429), McpUnavailable),
        (("", 400), McpError),
        (says("Queued.") | {"resultType": "task"}, McpError),
        (lambda message: (protocol.failure(message, -32602, "No."), 200), McpError),
    ],
)
def test_a_fault_says_whether_the_call_may_have_had_its_effect(peer, answer, fault):
    peer.will("tools/call", answer)
    with pytest.raises(fault):
        pay(client_of(peer.url))
    assert len(peer.got("tools/call")) == 1


def test_a_call_that_times_out_is_cancelled(peer):
    peer.will("tools/call", stay_silent)
    client = client_of(peer.url)
    client.connect()
    client.server.timeout = 0.5
    with pytest.raises(McpTimeout, match=r"within 0\.5 s"):
        pay(client)
    [cancelled] = peer.got("notifications/cancelled")
    assert cancelled["params"]["requestId"] == peer.got("tools/call")[0]["id"]


def test_a_reply_past_the_limit_is_dropped(peer, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 2**20)
    peer.will("tools/call", says("x" * 2**20))
    with pytest.raises(McpError, match="over the limit of"):
        pay(client_of(peer.url))


def test_pages_are_followed_until_a_cursor_repeats(peer):
    pages = [([tool("a"), "junk"], ""), ([tool("b", future=1)], "2"), ([tool("a")], "2")]
    peer.will("tools/list", *[{"tools": tools, "nextCursor": cursor} for tools, cursor in pages])
    assert [listed["name"] for listed in client_of(peer.url).list_tools()] == ["a", "b"]
    assert [m["params"].get("cursor") for m in peer.got("tools/list")] == [None, "", "2"]


def test_only_resources_are_told_apart_by_their_uri(peer):
    peer.tools = [tool("a", uri="docs://tools"), tool("b", uri="docs://tools"), tool("c", uri=None)]
    files = [{"name": "README", "uri": uri} for uri in ("a:1", "a:2")]
    peer.will("resources/list", {"resources": [*files, {"name": "nowhere"}]})
    client = client_of(peer.url)
    assert (client.list_tools(), client.list_resources()) == (peer.tools, files)


def test_content_that_a_model_cannot_read_is_named():
    blocks = [
        {"type": "image", "data": "cG5n", "mimeType": "image/PNG"},
        {"type": "audio", "data": "cG5n", "mimeType": "audio/wav"},
        {"type": "hologram", "uri": "a:b"},
    ]
    assert result_content({"content": blocks}) == [
        Image(b"png", "image/png"),
        "[An attachment (audio/wav) was left out: the model cannot read this type.]",
        '{"type": "hologram", "uri": "a:b"}',
    ]
    assert result_content({"content": [], "structuredContent": {"n": 1}}) == '{"n": 1}'


@pytest.mark.parametrize(
    "token",
    ["Bearer ada-secret\n", lambda: "ada-secret", lambda ctx: f"{ctx.principal}-secret"],
)
def test_credentials_are_sent_and_never_logged(peer, token):
    peer.will("tools/call", ("ada-secret, header-secret and query-secret are wrong", 401))
    log, url = [], f"{peer.url}?api_key=query-secret"
    with pytest.raises(McpError, match="check its token=") as raised:
        pay(client_of(url, log, token=token, headers={"X-Api-Key": "header-secret"}))
    assert peer.headers[-1]["authorization"] == "Bearer ada-secret"
    assert peer.headers[-1]["x-api-key"] == "header-secret"
    assert "-secret" not in f"{log} {raised.value}"


def test_secrets_in_initialize_are_not_logged_and_other_headers_spoil_no_result(peer):
    log, params = [], {"options": {"github_pat": "first-secret", "credentials": ["next-secret"]}}
    client = client_of(peer.url, log, initialize_params=params, headers={"X-Author": "Done in s1"})
    assert pay(client) == "Done in s1."
    assert "github_pat" in str(log)
    assert "-secret" not in str(log)


def test_a_redirect_is_followed_within_its_origin_only(peer):
    assert pay(client_of(peer.url.rstrip("/"))) == "Done in s1."
    other = Peer()
    with listening(other.app) as elsewhere:
        peer.will("tools/call", lambda message: redirect(f"{elsewhere}/mcp/", 307))
        with pytest.raises(McpError, match="give the URL that it redirects to"):
            pay(client_of(peer.url))
    assert other.heard == []
