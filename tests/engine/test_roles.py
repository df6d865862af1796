"""The host's code may take a role that has no rights on our tables."""

from uuid import uuid4

import pytest

from flask_solidloop.mcp import protocol
from flask_solidloop.testing import call, script


@pytest.fixture
def write_as_tenant(site):
    role = f"tenant_{uuid4().hex}"
    site.sql(f"CREATE ROLE {role}; GRANT ALL ON note, note_id_seq TO {role}")

    def write():
        if not site.notes():
            site.db.session.execute(site.db.text(f"SET LOCAL ROLE {role}"))
            site.note("once")

    yield write
    site.db.session.rollback()
    site.sql(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.mark.parametrize("where", ["tool", "layer", "on_mcp_session", "on_message", "on_finished"])
def test_the_role_ends_before_our_writes(site, write_as_tenant, where):
    def write(here):
        return write_as_tenant() if here == where else None

    site.tools.tool(lambda: write("tool"), name="act")
    site.solidloop.llm_middlewares.use(lambda turn, call_next: [call_next(turn), write("layer")])
    agent = site.agent(
        on_mcp_session=lambda self, session: write("on_mcp_session"),
        on_message=lambda self, message: message.role == "tool" and write("on_message"),
        on_finished=lambda self: write("on_finished"),
    )
    script(agent, call("act"), "Done.")
    loop = site.run(agent)
    assert (loop.output, loop.tool_calls[0].is_error, site.notes()) == ("Done.", False, ["once"])


def test_it_ends_after_the_hosts_own_call(site, write_as_tenant):
    site.tools.tool(write_as_tenant, name="act")
    script(agent := site.agent(), "Done.")
    site.commit(site.run(agent).mcp_sessions[0].call_tool("act", {}))
    assert site.notes() == ["once"]


def test_it_ends_after_an_outside_clients_call(site, write_as_tenant):
    site.tools.tool(write_as_tenant, name="act")
    site.app.register_blueprint(site.tools.blueprint(auth=lambda *_: "ann"), url_prefix="/mcp")
    client, hello = site.app.test_client(), {"protocolVersion": "2025-06-18"}
    opened = client.post("/mcp", json=protocol.request("initialize", hello))
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    acting = protocol.request("tools/call", {"name": "act"})
    result = client.post("/mcp", json=acting, headers=session).json["result"]
    assert (result.get("isError", False), site.notes()) == (False, ["once"])
