"""`flask solidloop replay`."""

import json

import httpx
import pytest

from flask_solidloop import Compaction, Finish, Price, Provider, Reply, Toolset, Usage
from flask_solidloop.testing import call, script
from tests.admin.test_rights import everything_stored
from tests.harness.site import sent

CANDIDATE = Provider("claude-x", dialect="anthropic", base_url="http://other.test", api_key="k")
LOOK, PAY = call("look", number=7), call("pay", number=7, fast=True)


def command(app, *words):
    with app.app_context():
        return app.test_cli_runner().invoke(
            args=["solidloop", *map(str, words)], catch_exceptions=False
        )


@pytest.fixture
def agent(site):
    site.tools.tool(lambda number: site.note("look") or "Shipped.", name="look")
    site.tools.tool(lambda number, fast: site.note("pay") or "Paid.", name="pay")
    provider = Provider("test", base_url="http://model.test/v1", price=Price(input=1000, output=0))
    return site.agent(provider=provider, system_prompt="Be kind.")


@pytest.fixture
def loop(site, agent):
    usage = Usage(10, 1)
    script(agent, Reply(tool_calls=[LOOK, PAY], usage=usage), Reply("It is  paid.", usage=usage))
    return site.run(agent, tenant="acme")


def test_the_same_turns_pass_with_todays_prompt_and_tools_and_stored_results(site, agent, loop):
    agent.system_prompt = "Be brief."
    site.tools.tool(lambda: "", name="newer")
    usage = Usage(30, 2)
    reordered = [call("pay", fast=True, number=7), LOOK]
    model = script(
        agent, Reply("Hm.", "", reordered, usage=usage), Reply("It is paid.\n", usage=usage)
    )
    result = command(site.app, "replay", loop.id)

    assert result.exit_code == 0
    assert " ".join(result.stdout.split()) == (
        f"Loop {loop.id} (Support): the same in 2 turns. tokens in tokens out cost "
        "stored 20 2 $0.0200 replay 60 4 $0.0600 1 loop: 1 the same, 0 departed."
    )
    assert sent(model.requests[-1]) == [("system", "Be brief."), *sent(model.requests[1])[1:]]
    assert len(model.requests[-1]["tools"]) == 3


@pytest.mark.parametrize(
    ("replies", "kind", "shown"),
    [
        ([LOOK], "another tool in turn 1 of 2", 'stored  calls pay {"number":7'),
        (["No."], "another tool in turn 1 of 2", "replay  answers: No."),
        ([[LOOK, call("pay", number=7, fast=1)]], "other arguments in turn 1", '"fast":1}'),
        ([[LOOK, PAY], "Paid\x1b[2J."], "another answer in turn 2", r"answers: Paid\x1b[2J."),
    ],
)
def test_it_stops_where_it_first_departs(site, agent, loop, replies, kind, shown):
    script(agent, *replies)
    result = command(site.app, "replay", loop.id)
    assert (result.exit_code, kind in result.stdout, shown in result.stdout) == (3, True, True)


def test_calls_only_takes_any_answer_but_not_a_refusal(site, agent, loop):
    for answer, status in ("Done!", 0), (Reply("No.", finish=Finish.REFUSED), 3):
        script(agent, [LOOK, PAY], answer)
        assert command(site.app, "replay", loop.id, "--calls-only").exit_code == status


def test_no_tool_or_hook_runs_and_what_middleware_commits_is_undone(site, agent, loop):
    ran = []
    for hook in "on_message", "on_status", "on_finished", "on_mcp_session":
        setattr(agent, hook, lambda *_, hook=hook: ran.append(hook))
    site.tools.on_initialize = lambda *_: ran.append("on_initialize")
    agent.mcps = [site.tools, added := Toolset("added")]
    added.on_initialize = site.tools.on_initialize

    @site.solidloop.llm_middlewares.use
    def mask(turn, call_next):
        site.commit(site.note("layer"), turn.loop.send("More."), turn.loop.freeze())
        turn.request.messages[0].content = "[masked]"
        call_next(turn)

    before, model = everything_stored(site), script(agent, [LOOK, PAY], "It is paid.")
    assert command(site.app, "replay", loop.id).exit_code == 0
    assert (ran, site.notes(), everything_stored(site)) == ([], ["look", "pay"], before)
    assert ("user", "[masked]") in sent(model.requests[-1])


@pytest.mark.parametrize(
    "params",
    [
        {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
        {"mcp_servers": [{"type": "url", "url": "https://bank.example/mcp", "name": "bank"}]},
    ],
)
def test_tools_that_the_provider_runs_are_left_out_and_that_is_said(site, agent, loop, params):
    agent.provider = Provider("m", dialect="anthropic", api_key="k", params=params | {"top_k": 5})
    model = script(agent, [LOOK, PAY], "It is paid.")
    assert "the provider runs were left out" in command(site.app, "replay", loop.id).stdout
    _, _, *replayed = model.requests
    assert len(replayed) == 2
    for request in replayed:
        assert [tool["name"] for tool in request["tools"]] == ["look", "pay"]
        assert (request["top_k"], "mcp_servers" in request) == (5, False)


def test_a_prompt_that_needs_a_hook_is_the_stored_one_and_that_is_said(site, agent, loop):
    agent.on_mcp_session = lambda self, session: setattr(self, "policy", "Be firm.")
    agent.system_prompt = property(lambda self: self.policy)
    model = script(agent, "No.")
    assert "used the stored system prompt" in command(site.app, "replay", loop.id).stdout
    assert sent(model.requests[-1])[0] == ("system", "Be kind.")


def test_another_model_or_provider_is_asked(site, agent, loop):
    model = script(agent, "No.", [LOOK, PAY], "It is paid.")
    assert "unknown" in command(site.app, "replay", loop.id, "--model", "next").stdout
    assert (model.requests[-1]["model"], agent.provider.model) == ("next", "test")
    result = command(site.app, "replay", loop.id, "--provider", f"{__name__}:CANDIDATE")
    assert (result.exit_code, model.http_requests[-1].url.host) == (0, "other.test")


def test_a_filter_takes_the_newest_and_one_failure_hides_no_other_result(site, agent, loop):
    script(agent, "One.", "Two.", "Three.")
    first, second, _ = (site.run(agent, tenant=tenant) for tenant in ("acme", "acme", "globex"))
    script(agent, httpx.Response(400), httpx.Response(503, headers={"retry-after": "0"}), "Uno.")
    filters = "--agent", "support", "--tenant", "acme", "--since", "1h", "--limit", 2
    result = command(site.app, "replay", *filters, "--json")
    failed, departed = json.loads(result.stdout)
    assert (result.exit_code, failed["loop_id"], departed["loop_id"]) == (1, second.id, first.id)
    assert "HTTP 400" in failed["error"]
    assert departed["departure"]["kind"] == "another answer"
    assert departed["departure"]["new"]["text"] == "Uno."
    assert float(departed["new"]["cost"]) > 0


def test_a_call_that_still_waits_and_a_compacted_history_are_replayed(site):
    site.tools.tool(lambda: "word " * 300, name="read")
    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)

    def reply(request):
        if request["messages"][-1]["content"].startswith("<transcript>"):
            return "The story so far."
        return call("refund" if "The story so far." in str(request) else "read")

    agent = site.agent(compaction=Compaction(at_tokens=1000))
    model = script(agent, *[reply] * 30)
    loop = site.run(agent)
    last = model.requests[-1]
    assert loop.waiting_for == "approval"
    assert command(site.app, "replay", loop.id).exit_code == 0
    assert model.requests[-1] is not last
    assert model.requests[-1] == last


@pytest.mark.parametrize(
    ("words", "status", "told"),
    [
        ([], 2, "Give either"),
        ([1, "--tenant", "acme"], 2, "Give either"),
        (["--agent", "Suport"], 2, "Did you mean 'Support'"),
        ([1, "--provider", "nowhere:x"], 2, "No module named 'nowhere'"),
        ([1, "--provider", "json:loads"], 2, "It is a function"),
        ([99], 1, "There is no loop 99"),
        (["--tenant", "nobody"], 1, "Nothing was compared"),
    ],
)
def test_a_mistake_is_named_and_never_passes(site, agent, words, status, told):
    result = command(site.app, "replay", *words)
    assert (result.exit_code, told in result.output) == (status, True)
