"""Arbitrary JSON and headers, mixed with enough of the protocol to get past the first check."""

import json
from collections import Counter
from typing import Any

from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from flask_solidloop import CallContext, Toolset
from flask_solidloop.mcp import headers, protocol
from tests.mcp.host import ENVELOPE, SECRET

AWKWARD = ["\x00", "\ud800", "", "=?base64?*?=", "x" * 5000, 10**30, float("inf"), -1, None]
ANY_JSON = st.recursive(
    st.sampled_from(AWKWARD) | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
ANY_HEADER = st.text(st.characters(max_codepoint=255, exclude_characters="\r\n"))

REQUESTS = [
    ("tools/call", {"name": "keep", "arguments": {"value": 1}}),
    ("prompts/get", {"name": "greet", "arguments": {"value": "a"}}),
    ("resources/read", {"uri": "shop://1"}),
    ("initialize", {"protocolVersion": "2025-03-26", "clientInfo": {"name": "a"}}),
    ("tools/list", {"cursor": "a"}),
    ("server/discover", {}),
    ("ping", {}),
]
HEADERS = [
    "authorization",
    "content-type",
    "content-length",
    "origin",
    "user-agent",
    "mcp-method",
    "mcp-name",
    headers.SESSION,
    headers.VERSION,
]


def places(node):
    for key, value in node.items():
        yield node, key
        if isinstance(value, dict):
            yield from places(value)


@st.composite
def requests(draw, session_id):
    method, params = draw(st.sampled_from(REQUESTS))
    message = json.loads(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    )
    sent = {"content-type": "application/json", "authorization": f"Bearer {SECRET}"}
    if draw(st.booleans()):
        message["params"]["_meta"] = {**ENVELOPE, protocol.IDEMPOTENCY_KEY: "key"}
        sent |= {headers.VERSION: protocol.MODERN_VERSION, **headers.mirrored(message, None)}
    else:
        sent[headers.SESSION] = session_id

    for node, key in draw(st.lists(st.sampled_from(list(places(message))), max_size=2)):
        node[key] = draw(ANY_JSON)
    for name in draw(st.lists(st.sampled_from(HEADERS), max_size=1)):
        sent[name] = draw(st.none() | ANY_HEADER)
    shape = draw(st.sampled_from(["message"] * 6 + ["batch", "json", "bytes"]))
    if shape == "bytes":
        return sent, draw(st.binary())
    body = draw(ANY_JSON) if shape == "json" else [message] if shape == "batch" else message
    return sent, json.dumps(body).replace("Infinity", "1e999").encode()


def test_no_request_is_a_500_or_runs_a_tool_without_a_principal(host):
    shop, principals, statuses = Toolset("shop"), [], Counter()

    def keep(value: Any, ctx: CallContext):
        principals.append(ctx.principal)
        return value

    shop.tool(keep)
    shop.prompt(keep, name="greet")
    shop.resource("shop://{value}")(keep)
    caller = host.mount(shop)
    caller.initialize("2025-03-26")

    @seed(1)
    @settings(max_examples=400, deadline=None, database=None, suppress_health_check=HealthCheck)
    @given(requests(caller.headers[headers.SESSION]))
    def check(request):
        sent, body = request
        principals.clear()
        environ = {
            ("" if name.startswith("content") else "HTTP_") + name.upper().replace("-", "_"): value
            for name, value in sent.items()
            if value is not None
        }
        response = caller.client.post("/mcp", data=body, environ_overrides=environ)
        assert response.status_code < 500
        if response.data:
            json.loads(response.data, parse_constant=int)
        admitted = sent["authorization"] == f"Bearer {SECRET}"
        assert set(principals) <= ({"bearer_token"} if admitted else set())
        statuses["ran" if principals else response.status_code] += 1

    check()
    assert statuses.keys() >= {"ran", 200, 400, 401, 403, 404, 415}
