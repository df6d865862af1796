"""The host's own use of a loop's servers: `on_mcp_session`, and the calls on `McpSession`."""

import pytest

from flask_solidloop import CallContext, HttpServer, McpError, McpServer, ToolError
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import sent
from tests.mcp.peer import tool
from tests.mcp.test_servers_in_a_loop import offered, run_later


@pytest.fixture
def shop(site):
    @site.tools.tool(requires_approval=True)
    def note(text: str, ctx: CallContext):
        site.note(text)
        site.commit()
        if text == "bad":
            raise ToolError("No.")
        return f"For {ctx.principal}."

    site.tools.tool(lambda: None, name="purge")
    site.tools.prompt(lambda tone: f"Be {tone}.", name="style")
    site.tools.resource("shop://policy")(lambda: "Thirty days.")
    return McpServer("shop", site.tools, prefix="shop", tools=["note"])


def test_the_hook_runs_before_the_model_and_can_feed_its_prompt(site, shop):
    def on_mcp_session(self, session):
        style = session.get_prompt("style", {"tone": "brief"})["messages"][0]["content"]["text"]
        self.policy = f"{style} {session.read_resource('shop://policy')['contents'][0]['text']}"
        session.call_tool("note", {"text": session.tools[0].name})
        self.loop.update_state(ready=True)

    prompt = property(lambda self: self.policy)
    agent = site.agent(mcps=[shop], on_mcp_session=on_mcp_session, system_prompt=prompt)
    model = script(agent, call("missing"), "Done.")
    loop = site.run(agent)
    assert [sent(request)[0] for request in model.requests] == [
        ("system", "Be brief. Thirty days.")
    ] * 2
    assert (site.notes(), loop.state) == (["shop_note"], {"ready": True})


def test_a_hook_that_raises_fails_the_loop_and_keeps_nothing(site, shop):
    def on_mcp_session(self, session):
        session.call_tool("note", {"text": "a"})
        raise KeyError("desk")

    loop = site.run(site.agent(mcps=[shop], on_mcp_session=on_mcp_session))
    assert (loop.status, loop.reason, site.notes()) == ("failed", "hook_error", [])
    assert loop.error.startswith("on_mcp_session raised KeyError")


def test_a_hook_is_tried_again_on_the_same_session_and_may_unlock_tools(site, peer):
    def on_mcp_session(self, session):
        session.call_tool("look")
        peer.tools.append(tool("unlocked"))
        session.refresh_tools()

    peer.will("tools/call", ("", 429))
    agent = site.agent(mcps=[HttpServer("bank", peer.url)], on_mcp_session=on_mcp_session)
    model = script(agent, "Done.")
    loop = site.run(agent)
    assert loop.waiting_for == "retry"
    run_later()
    assert (offered(model.requests[0]), peer.sessions) == (["pay", "look", "unlocked"], {"s1"})


@pytest.fixture
def session(site, shop):
    agent = site.agent(mcps=[shop], mcp_principal="ada")
    script(agent, "Hello.")
    return site.run(agent).mcp_sessions[0]


def test_a_call_joins_the_callers_transaction_and_is_logged(site, session):
    session.call_tool("note", {"text": "undone"})
    site.db.session.rollback()
    site.note("the host's")
    assert session.call_tool("note", {"text": "bad"})["isError"]
    result = session.call_tool("shop_note", {"text": "good"}, by="staff")
    site.commit()

    assert result["content"] == [{"type": "text", "text": "For ada."}]
    assert site.notes() == ["good", "the host's"]
    calls = [(e.by, e.url) for e in session.loop.events if e.method == "tools/call"]
    assert calls == [("host", "mcp://shop/note"), ("staff", "mcp://shop/note")]
    assert len(session.loop.messages) == 2


def test_what_the_server_lacks_or_the_allow_list_hides_raises(session):
    with pytest.raises(McpError, match="has no tool 'purge'"):
        session.call_tool("purge")
    with pytest.raises(McpError, match="Resource not found"):
        session.read_resource("shop://missing")


@pytest.fixture
def waiting(site, peer):
    """A loop that this process remembers, in the middle of its work."""
    agent = site.agent(mcps=[HttpServer("bank", peer.url, requires_approval=True)])
    return script(agent, call("pay"), "Done."), site.run(agent)


def test_refreshed_tools_reach_the_next_turn(site, peer, waiting):
    model, loop = waiting
    peer.tools[1] = tool("new")
    site.commit(loop.mcp_sessions[0].refresh_tools())
    site.commit(loop.tool_calls[0].approve())
    run_jobs()
    assert [offered(request) for request in model.requests] == [["pay", "look"], ["pay", "new"]]


def test_a_session_that_the_host_had_to_open_again_is_the_loops_too(site, peer, waiting):
    _, loop = waiting
    peer.sessions.clear()
    site.commit(loop.mcp_sessions[0].call_tool("look"))
    site.commit(loop.tool_calls[0].approve())
    run_jobs()
    assert loop.tool_calls[0].result == "Done in s2."
