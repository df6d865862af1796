"""Slips that would pass in silence, and spellings that should simply work."""

from datetime import timedelta
from pathlib import Path

import pytest

from flask_solidloop import (
    Budget,
    ConfigurationError,
    Document,
    HttpServer,
    Image,
    McpServer,
    Postpone,
    Tool,
)
from flask_solidloop.config import Settings
from flask_solidloop.mcp.servers import as_server
from flask_solidloop.testing import call, script


async def later(self):
    pass


@pytest.mark.parametrize(
    ("members", "advice"),
    [
        ({"max_step": 3}, "Did you mean 'max_steps'"),
        ({"budgets": Budget(tokens=1)}, "Did you mean 'budget'"),
        ({"instructions": "Be brief."}, "Did you mean 'system_prompt'"),
        ({"on_finish": lambda self: None}, "Did you mean 'on_finished'"),
        ({"on_finished": later}, "cannot be async"),
        ({"on_status": lambda self: None}, r"Write def on_status\(self, previous\)"),
        ({"mcp_principal": lambda self: "me"}, "add @property"),
    ],
)
def test_a_slip_in_an_agent_is_refused_when_it_is_registered(site, members, advice):
    with pytest.raises(ConfigurationError, match=advice):
        site.agent(**members)


def test_an_agent_may_have_members_of_its_own(site):
    agent = site.agent(model="gpt-5", tools=[], _instructions="", greet=lambda self: "Hi.")
    with pytest.raises(ConfigurationError, match="has no loop"):
        _ = agent().loop


def test_a_slip_in_a_tool_is_refused_when_it_is_made():
    with pytest.raises(ConfigurationError, match="ctx: CallContext"):
        Tool(lambda number, ctx: None, name="find")
    with pytest.raises(ConfigurationError, match=r"\(arguments, ctx\)"):
        Tool(lambda: None, name="pay", requires_approval=lambda arguments: True)


def test_a_slip_in_an_allow_list_is_logged(site, caplog):
    site.tools.tool(lambda: None, name="find_order")
    agent = site.agent(mcps=[McpServer("shop", site.tools, tools=["find_orders"])])
    script(agent, "Hi.")
    site.run(agent)
    assert "Did you mean 'find_order'?" in caplog.text


def test_a_slip_in_a_script_names_its_fix(site):
    with pytest.raises(TypeError, match="name of a tool"):
        call(print)
    with pytest.raises(TypeError, match="agent's class"):
        script("Support")


def test_a_timedelta_serves_wherever_seconds_do():
    minute = timedelta(minutes=1)
    assert {
        Budget(seconds=minute).seconds,
        Postpone(minute).seconds,
        Tool(lambda: None, name="act", timeout=minute).timeout,
        as_server(HttpServer("docs", "http://127.0.0.1/mcp", timeout=minute)).timeout,
    } == {60}


def test_an_attachments_type_is_read_as_people_give_it():
    names = "a.CSV", Path("docs/a.md"), "a.pdf", None
    assert [Document(b"x", name=name).media_type for name in names] == [
        "text/csv",
        "text/markdown",
        "application/pdf",
        "text/plain",
    ]
    assert Image(b"x", "image/JPG").media_type == "image/jpeg"
    with pytest.raises(ValueError, match="not a media type"):
        Image(b"x", None)


@pytest.mark.parametrize("off", [False, "False", "off"])
def test_the_admin_is_turned_off_by_any_no(off):
    assert Settings.from_config({"SOLIDLOOP_ADMIN_PREFIX": off}).admin_prefix is None
