"""The sessions of legacy clients."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, McpInboundSession, ToolError, Toolset
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.headers import SESSION, VERSION

shop = Toolset("shop", version="1.2.3")


def by_token(token, request):
    return token


@pytest.mark.parametrize("asked", [*protocol.LEGACY_VERSIONS, "1999-01-01"])
def test_initialize_agrees_on_a_version_and_stores_the_session(host, asked):
    result = host.mount(shop).initialize(asked).json["result"]
    [session] = host.all(McpInboundSession)
    agreed = "2025-11-25" if asked == "1999-01-01" else asked
    assert result["protocolVersion"] == session.protocol_version == agreed
    assert result["serverInfo"] == {"name": "shop", "version": "1.2.3"}
    assert (session.toolset, session.by) == ("shop", "bearer_token")
    assert session.client_info == {"name": "test"}


def test_a_session_from_its_start_to_its_end(host):
    caller = host.mount(shop)
    assert caller.legacy("ping").status_code == 400
    caller.initialize()
    noted = caller.post(protocol.notification("notifications/initialized"))
    assert (noted.status_code, noted.data) == (202, b"")
    ping = {"jsonrpc": "2.0", "id": 0, "method": "ping"}
    for _ in range(2):
        assert caller.post(ping).json == {"jsonrpc": "2.0", "id": 0, "result": {}}
    assert caller.post(ping, {VERSION: "1999-01-01"}).status_code == 400
    assert caller.legacy("tools/dance").json["error"]["code"] == -32601
    assert caller.client.delete("/mcp", headers=caller.headers).status_code == 204
    assert caller.legacy("ping").status_code == 404

    [session] = host.all(McpInboundSession)
    assert session.ended_at is not None
    assert [event.status_code for event in session.events] == [200, 202, 200, 200, 400, 200, 204]


def test_a_request_notes_the_last_use(host):
    caller = host.mount(shop)
    caller.initialize()
    earlier = McpInboundSession.created_at - timedelta(hours=1)
    with host.engine.begin() as connection:
        connection.execute(sa.update(McpInboundSession).values(last_used_at=earlier))
    caller.legacy("ping")
    [session] = host.all(McpInboundSession)
    assert session.last_used_at > session.created_at


@pytest.mark.parametrize("auth", [by_token, lambda token, request: {"user": token}])
def test_another_principals_or_toolsets_session_id_is_a_404(host, auth):
    host.mount(shop, auth=auth)
    host.mount(Toolset("staff"), "/staff", auth=auth)
    ada = host.caller(token="ada")
    ada.initialize()
    for other in [host.caller(token="bob"), host.caller("/staff", token="ada")]:
        other.headers[SESSION] = ada.headers[SESSION]
        assert other.legacy("ping").status_code == 404
        assert other.client.delete(other.path, headers=other.headers).status_code == 404
    assert ada.legacy("ping").status_code == 200


class Workspaces(Toolset):
    def on_initialize(self, params, ctx):
        if "workspace" not in params:
            raise ToolError("Name a workspace.")
        return params["workspace"]


def test_on_initialize_names_the_session_or_refuses_it(host):
    workspaces = Workspaces("workspaces")

    @workspaces.tool
    def where(ctx: CallContext):
        return f"{ctx.principal} in {ctx.session_id}"

    host.mount(workspaces, auth=by_token)
    ada, bob = host.caller(token="ada"), host.caller(token="bob")
    assert ada.initialize().json["error"]["message"] == "Name a workspace."
    assert "error" in ada.initialize(workspace="not a header\n").json
    assert (ada.headers.get(SESSION), host.all(McpInboundSession)) == (None, [])

    for caller in [ada, bob]:
        assert caller.initialize(workspace="w1").headers[SESSION] == "w1"
    bob.client.delete("/mcp", headers=bob.headers)
    assert "ada in w1" in ada.legacy("tools/call", name="where").text


@pytest.mark.parametrize("version", protocol.LEGACY_VERSIONS)
def test_only_the_version_that_has_batches_takes_one(host, version):
    caller = host.mount(shop)
    caller.initialize(version)
    ping = protocol.request("ping", {})
    response = caller.post([ping, protocol.notification("notifications/initialized"), ping])
    if version == "2025-03-26":
        assert response.json == [protocol.success(ping, {})] * 2
        assert caller.post([]).json["error"]["code"] == -32600
    else:
        assert (response.status_code, response.json["error"]["code"]) == (400, -32600)


def test_a_catalogue_that_fails_within_a_batch_costs_only_that_reply(host):
    class Flaky(Toolset):
        def find_tool(self, name, ctx):
            return {"pay": super().find_tool("pay", ctx)}[name]

    flaky = Flaky("flaky")
    flaky.tool(lambda: "Paid.", name="pay")
    caller = host.mount(flaky)
    caller.initialize("2025-03-26")
    names = ["pay", "broken", "pay"]
    calls = [protocol.request("tools/call", {"name": name}) for name in names]

    replies = caller.post(calls).json

    assert [reply["id"] for reply in replies] == [each["id"] for each in calls]
    assert ["error" in reply for reply in replies] == [False, True, False]
