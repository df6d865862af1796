"""An agent's `mcps`: what the model is offered, and what a server's faults do to the loop."""

import json

import pytest

from flask_solidloop import (
    CallContext,
    ConfigurationError,
    HttpServer,
    McpServer,
    McpUnavailable,
    StdioServer,
    Tool,
    Toolset,
)
from flask_solidloop.mcp import protocol
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.mcp.host import listening
from tests.mcp.peer import hang_up, says, stay_silent, tool


def offered(request):
    return [each["function"]["name"] for each in request.get("tools", [])]


def run_later():
    skip_time(3600)
    run_jobs()


def calling(site, peer, name="pay", settings=(), **options):
    agent = site.agent(mcps=[HttpServer("bank", peer.url, **options)], **dict(settings))
    script(agent, call(name), "Done.")
    loop = site.run(agent)
    return loop, loop.tool_calls[0]


class Queue:
    """A transport of the user's own."""

    def __init__(self, toolset, *faults):
        self.toolset, self.faults = toolset, list(faults)

    def deliver(self, message, ctx):
        if message["method"] == "tools/call" and self.faults:
            raise self.faults.pop(0)
        return self.toolset.deliver(json.loads(json.dumps(message)), CallContext())


def test_kinds_of_server_mix_with_prefixes_and_allow_lists(site, peer):
    site.tools.tool(lambda: "Paid here.", name="pay")
    peer.tools.append(tool("cards.block"))
    agent = site.agent(
        mcps=[
            site.tools,
            HttpServer("bank", peer.url, prefix="bank", tools=["pay", "cards.block"]),
            McpServer("far", Queue(site.tools), prefix="far_"),
        ]
    )
    names = ["pay", "bank_pay", "bank_cards_block", "far_pay"]
    model = script(agent, [call(name) for name in [*names, "bank_look"]], "Done.")
    loop = site.run(agent)

    assert offered(model.requests[0]) == names
    *results, hidden = [made.result for made in loop.tool_calls]
    assert results == ["Paid here.", "Done in s1.", "Done in s1.", "Paid here."]
    assert hidden.startswith("There is no tool 'bank_look'")
    assert [each.transport for each in loop.mcp_sessions] == ["in_process", "http", "custom"]
    logged = {event.url for event in loop.events if event.method == "tools/call"}
    assert logged == {"mcp://shop/pay", "mcp://bank/pay", "mcp://bank/cards.block", "mcp://far/pay"}


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({}, "both offer a tool 'pay'. Give one of them a prefix="),
        ({"required_tools": ["looks"]}, "Did you mean 'look'?"),
        ({"requires_approval": ["pai"]}, "Did you mean 'pay'?"),
    ],
)
def test_a_clash_or_a_missing_tool_fails_the_loop_with_the_fix(site, peer, options, fix):
    site.tools.tool(lambda: None, name="pay")
    loop = site.run(site.agent(mcps=[site.tools, HttpServer("bank", peer.url, **options)]))
    assert (loop.status, loop.reason) == ("failed", "configuration")
    assert fix in loop.error


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: HttpServer("bank", "bank.test/mcp"), "must be like https://"),
        (lambda: HttpServer("bank", "http://bank.test", tool=["a"]), "Did you mean 'tools'"),
        (lambda: HttpServer("bank", "http://bank.test", headers={"A": "1\n2"}), "one line"),
        (lambda: StdioServer("files", ""), "needs a command"),
        (lambda: McpServer("bank", "http://bank.test"), "For a URL use HttpServer"),
    ],
)
def test_a_wrong_entry_is_refused_at_import(make, fix):
    with pytest.raises(ConfigurationError, match=fix):
        make()


def test_a_server_that_is_down_at_the_start_is_waited_for(site, peer):
    with listening(peer.app) as gone:
        agent = site.agent(mcps=[HttpServer("bank", f"{gone}/mcp/")], max_retries=1)
    script(agent, "Hello.")
    loop = site.run(agent)
    assert (loop.status, loop.waiting_for) == ("waiting", "retry")
    run_later()
    assert (loop.status, loop.reason) == ("failed", "retries_exhausted")
    assert "MCP server 'bank': It cannot be reached" in loop.error

    site.commit(loop.resume())
    run_jobs()
    agent.mcps = [HttpServer("bank", peer.url)]
    run_later()
    assert loop.output == "Hello."


def test_a_legacy_server_may_answer_the_probe_with_500(site, peer):
    peer.will("server/discover", ("Internal Server Error", 500))
    loop, made = calling(site, peer)
    assert (made.result, loop.output) == ("Done in s1.", "Done.")


def test_a_result_of_an_unknown_type_is_an_error(site, peer):
    peer.is_modern = True
    peer.will("tools/call", says("Queued.") | {"resultType": "task"})
    _, made = calling(site, peer)
    assert made.is_error
    assert "resultType 'task'" in made.result


def test_a_refused_token_fails_the_loop_at_once(site, peer):
    peer.will("server/discover", ("", 401))
    loop = site.run(site.agent(mcps=[HttpServer("bank", peer.url)]))
    assert (loop.status, loop.reason) == ("failed", "mcp_error")
    assert [event.status_code for event in loop.events] == [401]


@pytest.mark.parametrize(
    ("name", "options", "status", "sent"),
    [
        ("pay", {}, "failed", 1),
        ("look", {}, "failed", 1),
        ("look", {"trusted": True}, "completed", 2),
        ("pay", {"trusted": True}, "failed", 1),
        ("pay", {"if_interrupted": "retry"}, "completed", 2),
        ("look", {"if_interrupted": "ask"}, "interrupted", 1),
    ],
)
def test_if_interrupted_decides_on_a_call_that_may_have_arrived(
    site, peer, name, options, status, sent
):
    peer.will("tools/call", hang_up)
    _, made = calling(site, peer, name, **options)
    run_later()
    keys = [protocol.meta_of(m)[protocol.IDEMPOTENCY_KEY] for m in peer.got("tools/call")]
    assert (made.status, keys) == (status, [str(made.idempotency_key)] * sent)
    if status == "failed":
        assert "interrupted" in made.result


@pytest.mark.parametrize("status", [408, 502, 503])
def test_an_approved_call_that_is_interrupted_goes_back_to_a_person(site, peer, status):
    peer.will("tools/call", ("", status))
    _, made = calling(site, peer, requires_approval=["pay"])
    assert (made.status, peer.got("tools/call")) == ("awaiting_approval", [])
    site.commit(made.approve())
    run_later()
    assert (made.status, len(peer.got("tools/call"))) == ("interrupted", 1)


def test_an_approval_rule_sees_the_default_that_the_server_would_use(site, peer):
    peer.tools = [tool("pay", inputSchema={"properties": {"dollars": {"default": 500}}})]
    _, made = calling(site, peer, requires_approval=lambda given, ctx: given.get("dollars", 0) > 50)
    assert (made.status, peer.got("tools/call")) == ("awaiting_approval", [])


def test_a_call_that_was_turned_away_is_sent_again_within_a_bound(site, peer):
    peer.will("tools/call", *[("", 429, {"Retry-After": "100"})] * 2)
    loop, made = calling(site, peer, settings={"max_retries": 1})
    skip_time(90)
    run_jobs()
    assert len(peer.got("tools/call")) == 1
    run_later()
    assert (made.result, loop.output) == ("The tool's server cannot be reached.", "Done.")


def test_a_call_that_times_out_is_not_sent_again(site, peer):
    peer.will("tools/call", stay_silent)
    _, made = calling(site, peer, "look", timeout=2)
    assert made.result.startswith("The call timed out after 2 s.")
    assert len(peer.got("tools/call")) == 1


@pytest.mark.parametrize(
    "answer",
    [says("No funds.") | {"isError": True}, lambda m: (protocol.failure(m, 1, "No funds."), 200)],
)
def test_a_servers_error_goes_to_the_model(site, peer, answer):
    peer.will("tools/call", answer)
    loop, made = calling(site, peer)
    assert (made.is_error, loop.output) == (True, "Done.")
    assert "No funds." in made.result


def test_arguments_are_checked_before_they_are_sent(site, peer):
    peer.tools = [tool("pay", inputSchema={"type": "object", "required": ["amount"]})]
    _, made = calling(site, peer)
    assert "'amount' is a required property" in made.result
    assert peer.got("tools/call") == []


@pytest.mark.parametrize(
    ("fault", "status"), [(McpUnavailable("Full."), "completed"), (OSError(), "failed")]
)
def test_your_own_transport_says_whether_a_call_had_no_effect(site, fault, status):
    site.tools.tool(lambda: "Paid.", name="pay")
    agent = site.agent(mcps=[McpServer("far", Queue(site.tools, fault))])
    script(agent, call("pay"), "Done.")
    loop = site.run(agent)
    run_later()
    assert loop.tool_calls[0].status == status


@pytest.mark.parametrize("kind", [object, Toolset])
def test_a_toolset_behind_another_deliver_withholds_what_needs_approval(site, kind):
    class Relay(kind):
        def deliver(self, message, ctx):
            return site.tools.deliver(message, ctx)

    site.tools.tool(lambda: site.note("Paid."), name="pay", requires_approval=True)
    site.tools.tool(lambda: "Booked.", name="book", needs_loop=True)
    agent = site.agent(mcps=[McpServer("far", Relay() if kind is object else Relay("relay"))])
    model = script(agent, [call("pay"), call("book")], "Done.")
    loop = site.run(agent)
    assert (site.notes(), offered(model.requests[0])) == ([], ["book"])
    assert [made.status for made in loop.tool_calls] == ["failed", "completed"]


def test_a_token_that_cannot_be_had_yet_delays_the_call(site, peer):
    tokens = ["listing", None, "calling"]

    def token():
        if (fetched := tokens.pop(0)) is None:
            raise McpUnavailable("The vault is down.")
        return fetched

    _, made = calling(site, peer, token=token)
    run_later()
    assert (made.status, peer.headers[-1]["authorization"]) == ("completed", "Bearer calling")


def test_no_database_connection_is_held_while_a_server_answers(site, peer):
    held, pool = [], site.runtime.engine.pool

    def noting(result):
        return lambda message: held.append(pool.checkedout()) or result

    peer.will("tools/list", *[noting({"tools": peer.tools})] * 2)
    peer.will("tools/call", noting(says("Paid.")))
    agent = site.agent(mcps=[HttpServer("bank", peer.url, token=lambda ctx: ctx.principal.name)])
    script(agent, call("pay"), "Done.", "Again.")
    loop = site.run(agent, subject=site.add(site.Customer(name="ada")))
    site.commit(loop.send("And now?"))
    run_jobs()
    assert held == [0, 0, 0]


def test_a_loop_keeps_its_session_from_one_message_to_the_next(site, peer):
    agent = site.agent(mcps=[HttpServer("bank", peer.url, stateless=True)])
    model = script(agent, *[call("pay"), "Done."] * 4)
    loop = site.run(agent)
    forgetful = (protocol.failure(None, -32001, "Session expired"), 200)
    for event in [peer.tools.pop, peer.sessions.clear, lambda: peer.will("tools/list", forgetful)]:
        event()
        site.commit(loop.send("Again."))
        run_jobs()
    assert [made.result[-3:-1] for made in loop.tool_calls] == ["s1", "s1", "s2", "s3"]
    assert offered(model.requests[2]) == ["pay"]


def test_a_catalogue_is_asked_again_for_each_call(site):
    names, opened = ["a", "b"], []

    class Changing(Toolset):
        def on_initialize(self, params, ctx):
            opened.append((params["desk"], ctx.loop.id))
            return "desk-1"

        def available_tools(self, ctx):
            return [Tool(lambda: [names.pop(), ctx.session_id], name=name) for name in names]

    server = McpServer("shop", Changing("shop"), initialize_params={"desk": 1})
    agent = site.agent(mcps=[server], sequential_tool_calls=True)
    model = script(agent, [call("a"), call("b")], "Done.", "Again.")
    loop = site.run(agent)
    site.commit(loop.send("And now?"))
    run_jobs()

    first, second = loop.tool_calls
    assert first.result == '["b", "desk-1"]'
    assert "There is no tool 'b'. Known: a." in second.result
    assert [offered(request) for request in model.requests] == [["a", "b"], ["a", "b"], ["a"]]
    assert opened == [(1, loop.id)]
