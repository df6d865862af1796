"""Tools that a model has to search for."""

import json
from decimal import Decimal
from itertools import pairwise, product

import pytest

from flask_solidloop import Call, HttpServer, McpServer, Provider, Toolset
from flask_solidloop.mcp.offers import DEFERRED_KEY, offered
from flask_solidloop.testing import call, run_jobs, script
from tests.mcp.host import SECRET

THINGS = "issue comment label project sprint user team page file board tag wiki note goal hook"
ACTS = "create get list update delete archive restore watch export merge"


def catalogue(**options):
    tools = Toolset("tracker", **options)
    for act, thing in product(ACTS.split(), THINGS.split()):
        about = f"{act.capitalize()} one {thing} of the workspace."
        tools.tool(lambda title="": f"Did {title}", name=f"{act}_{thing}", description=about)
    return tools


def use(name, **arguments):
    return Call("", "use_tool", json.dumps({"name": name, "arguments": arguments}))


def found(tool_call):
    return [json.loads(line)["name"] for line in tool_call.result.splitlines()[1:]]


def without_cache_marks(value):
    if isinstance(value, dict):
        return {k: without_cache_marks(v) for k, v in value.items() if k != "cache_control"}
    return [*map(without_cache_marks, value)] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("dialect", "history"),
    [
        ("openai", "messages"),
        ("anthropic", "messages"),
        ("gemini", "contents"),
        ("openai_responses", "input"),
    ],
)
def test_requests_stay_small_and_only_grow_at_the_end(site, dialect, history):
    site.tools.tool(lambda: "Noon.", name="clock")
    provider = Provider("test", base_url="http://model.test/v1", dialect=dialect, api_key="none")
    agent = site.agent(provider=provider, mcps=[site.tools, catalogue(deferred=True)])
    replies = call("search_tools", query="create an issue"), use("create_issue", title="it")
    script(agent, *replies, use("get_page"), "Done.")
    loop = site.run(agent)

    search, create, _ = loop.tool_calls
    assert found(search)[0] == "create_issue"
    assert (create.name, create.arguments, create.result) == (
        "create_issue",
        {"title": "it"},
        "Did it",
    )
    sent = [without_cache_marks(json.loads(e.request)) for e in loop.events if e.kind == "model"]
    for before, after in pairwise(sent):
        assert after | {history: after[history][: len(before[history])]} == before
    tools = json.dumps(sent[-1]["tools"])
    assert all(word in tools for word in ("clock", "search_tools", "use_tool", "tracker"))
    assert len(tools) < 1500
    assert json.dumps(sent[-1][history]).count('"name": "use_tool"') >= 2


def test_approval_and_middleware_see_the_tool_itself(site, host):
    host.mount(catalogue())
    options = {"prefix": "t", "deferred": True, "requires_approval": ["delete_issue"]}
    agent = site.agent(
        mcps=[HttpServer("tracker", f"{host.listen()}/mcp", token=SECRET, **options)]
    )
    seen = []

    def around_turn(turn, call_next):
        call_next(turn)
        seen.extend(each.name for each in turn.reply.tool_calls)

    site.solidloop.llm_middlewares.use(around_turn)
    site.solidloop.tool_middlewares.use(lambda run, go: (seen.append(run.name), go(run))[1])
    script(agent, use("t_delete_issue", title="7"), call("t_delete_issue", title="8"), "Done.")
    loop = site.run(agent)
    for title in "7", "8":
        [waiting] = loop.pending_approvals
        assert (waiting.name, waiting.arguments) == ("t_delete_issue", {"title": title})
        site.commit(waiting.approve())
        run_jobs()
    assert [each.result for each in loop.tool_calls] == ["Did 7", "Did 8"]
    assert seen == ["t_delete_issue"] * 4


def test_the_search(site):
    tools = catalogue()
    tools.tool(lambda: "", name="sendInvoice", description="Emails the bill to a customer.")
    queries = [
        "list_sprint",
        "Archiving the boards",
        "send invoices",
        "bills",
        "'&|!:*\\ \0",
        "",
        "zebra",
    ]
    agent = site.agent(mcps=[McpServer("tracker", tools, deferred=True)])
    script(agent, [call("search_tools", query=query) for query in queries], "Done.")
    calls = site.run(agent).tool_calls
    best = [found(each)[0] for each in calls[:4]]
    assert best == ["list_sprint", "archive_board", "sendInvoice", "sendInvoice"]
    assert len(found(calls[0])) == 5
    assert [each.result.count(",") for each in calls[4:]] == [150] * 3


def test_what_is_not_allowed_is_neither_found_nor_run(site):
    agent = site.agent(mcps=[McpServer("t", catalogue(), deferred=True, tools=["get_issue"])])
    script(agent, [call("search_tools", query="delete_issue"), use("delete_issue")], "Done.")
    search, refused = site.run(agent).tool_calls
    assert found(search) == ["get_issue"]
    assert (refused.name, refused.status) == ("use_tool", "failed")
    assert "Search first" in refused.result


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (
            '{"name": "pay", "arguments": {"amount": 0.10000000000000000001}}',
            "0.10000000000000000001",
        ),
        ('{"name": "pay", "arguments": "{\\"amount\\": 5}"}', "5"),
        ('{"name": "pay", "arguments": "{\\"amount"}', "not one whole JSON object"),
        ('{"name": "pay", "arguments": [5]}', "not one whole JSON object"),
        ('{"name": "pay", "arguments": null}', "amount"),
        ('{"name": "pay", "amount": 5}', "amount"),
        ('{"name": ["pay"]}', "name"),
    ],
)
def test_arguments_as_models_write_them(site, arguments, told):
    tools = Toolset("bank", deferred=True)

    @tools.tool
    def pay(amount: Decimal):
        return str(amount)

    agent = site.agent(mcps=[tools])
    script(agent, Call("", "use_tool", arguments), "Done.")
    loop = site.run(agent)
    assert told in loop.tool_calls[0].result
    assert (loop.tool_calls[0].status == "completed") == told[0].isdigit()
    assert loop.output == "Done."


def test_a_server_cannot_defer_its_own_tool():
    assert not offered({"name": "a", "annotations": {DEFERRED_KEY: True}}, "").is_deferred
