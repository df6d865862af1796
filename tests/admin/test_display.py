"""Pages show what was stored as it is, and say where they stop."""

import httpx
import pytest

from flask_solidloop import Budget, Call, Image, Price, Provider, Reply, Usage, bearer_token
from flask_solidloop.admin import family, json_text
from flask_solidloop.admin.views import details
from flask_solidloop.testing import call, script
from tests.admin.scene import KEY
from tests.admin.visitor import Page
from tests.harness.model import Gate
from tests.operations.test_doctor import doctor

PNG = b"\x89PNG\r\n" + b"pixels" * 50


def test_a_client_with_no_session_is_listed_once_and_found(site, admin):
    site.app.register_blueprint(site.tools.blueprint(auth=bearer_token(KEY)), url_prefix="/mcp")
    for name in "Help desk", "Help desk", "Editor":
        meta = {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": {},
            "io.modelcontextprotocol/clientInfo": {"name": name, "version": "1"},
        }
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": meta}}
        headers = {"Mcp-Protocol-Version": "2026-07-28", "Mcp-Method": "tools/list"}
        answer = admin.post("/mcp", json=body, headers=headers | {"Authorization": f"Bearer {KEY}"})
        assert (answer.status_code, answer.headers.get("Mcp-Session-Id")) == (200, None)

    assert len(admin.page("/clients").ids("clients")) == 2
    found = admin.page("/clients", search="help desk")
    assert "Help desk shop bearer_token 2026-07-28 no session" in found.text
    (client,) = found.ids("clients")
    assert admin.page(f"/clients/{client}").ids("events") == [2, 1]
    assert admin.page("/events", search="bearer_token").ids("events") == [3, 2, 1]


def test_escaped_letters_are_written_out_and_can_be_searched(site, admin):
    site.tools.tool(lambda city: '{"shop": "Caf\\u00e9", "n": "' + "x" * 30_000 + '"}', name="find")
    agent = site.agent()
    script(agent, Call("", "find", '{"city": "Orl\\u00e9ans"}'), "Done.")
    loop = site.run(agent)
    result = loop.messages[2]
    for path in f"/loops/{loop.id}", "/messages", f"/messages/{result.id}", "/calls", "/calls/1":
        text = admin.page(path).text
        assert "\\u00e9" not in text, path
        assert "Café" in text or "Orléans" in text
    assert admin.page("/messages", search="café").ids("messages") == [result.id]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (r'["\\u00e9", "\ud83d\ude42"]', '[\n  "\\\\u00e9",\n  "🙂"\n]'),
        (r'{"a":"\u0022\u202e\ud83d', r'{"a":"\u0022\u202e\ud83d'),
        (r"C:\u00e9", r"C:\u00e9"),
        ('{"a":{},"b":["x, {y}"]}', '{\n  "a": {},\n  "b": [\n    "x, {y}"\n  ]\n}'),
    ],
)
def test_only_escapes_of_visible_letters_in_json_are_written_out(text, shown):
    assert json_text.pretty(text) == shown


def test_the_wire_view_keeps_numbers_repeated_keys_and_escapes(site, admin):
    agent = site.agent()
    script(agent, httpx.Response(400, text=r'{"price":1.10,"n":1E3,"k":"\u00e9","k":2}'))
    page = admin.page(f"/events/{site.run(agent).events[-1].id}")
    assert r'{ "price": 1.10, "n": 1E3, "k": "\u00e9", "k": 2 }' in page.text


def test_a_result_that_is_an_image_is_shown(site, admin):
    site.tools.tool(lambda: Image(PNG, "image/png"), name="photo")
    agent = site.agent()
    script(agent, call("photo"), "Done.")
    loop = site.run(agent)
    address = f"/solidloop/messages/{loop.messages[2].id}/attachments/0"
    for path in f"/loops/{loop.id}", "/calls/1", f"/messages/{loop.messages[2].id}":
        assert address in admin.page(path).values("src"), path
    assert admin.get(address).data == PNG
    assert "a file" in admin.page("/messages").text
    answer = Page(admin.act(f"/servers/{loop.mcp_sessions[0].id}/tools", name="photo").text)
    assert answer.values("src")[0].startswith("data:image/png;base64,iVBOR")


def test_a_search_says_how_much_it_reads_and_reads_all_of_one_loop(site, admin):
    loop = site.start(site.agent(), "hay " * 3000 + "needle")
    for kind in "messages", "loops":
        assert "first 10,000 characters" in admin.page(f"/{kind}", search="needle").text
        assert "10,000" not in admin.page(f"/{kind}").text
    page = admin.page("/messages", search="needle", loop=loop.id)
    assert (page.ids("messages"), "10,000" in page.text) == ([loop.messages[0].id], False)


def test_a_servers_older_events_are_a_link_away_and_tools_match_in_part(site, admin, monkeypatch):
    monkeypatch.setattr(details, "MAX_EVENTS", 2)
    for name in "find_order", "find_user", "refund":
        site.tools.tool(lambda: "Done.", name=name)
    agent = site.agent()
    script(agent, [call("find_order"), call("find_user"), call("refund")], "Done.")
    loop = site.run(agent)
    page = admin.page(f"/servers/{loop.mcp_sessions[0].id}")
    seen = page.ids("events") + admin.page(page.link("next")).ids("events")
    assert seen == [event.id for event in reversed(loop.events) if event.kind == "mcp"]

    for text, ids in ("FIND", [2, 1]), ("order", [1]), ("refund", [3]), ("%", []):
        assert admin.page("/calls", function=text).ids("calls") == ids


def test_a_parent_has_its_familys_cost_and_counts_all_its_children(site, admin, monkeypatch):
    monkeypatch.setattr(family, "MAX_CHILDREN", 2)
    provider = Provider("test", base_url="http://model.test/v1", price=Price(input=1000, output=0))
    checker = site.agent("Checker", provider=provider)
    agent = site.agent(provider=provider, mcps=[checker.as_tool("Checks.")])
    two_cents = Usage(20, 0)
    asking = Reply(tool_calls=[call("checker", task="Check.")] * 3, usage=two_cents)
    script(agent, asking, Reply("Done.", usage=two_cents))
    script(checker, *[Reply("Fine.", usage=two_cents)] * 3)
    text = admin.page(f"/loops/{site.run(agent).id}").text
    assert "Cost $0.0400 Cost with children $0.10 Tokens with children 100" in text
    assert "These are the newest. All 3 children" in text


def test_a_paused_child_needs_a_person_until_its_parent_is_paused_too(site, admin, monkeypatch):
    monkeypatch.setattr(family, "MAX_CHILDREN", 1)
    site.tools.tool(lambda: "42", name="look")
    checker = site.agent("Checker", max_steps=1)
    agent = site.agent(mcps=[checker.as_tool("Checks.")])
    script(agent, [call("checker", task="Long."), call("checker", task="Short.")])
    script(checker, *[lambda body: call("look") if "Long." in str(body) else "Fine."] * 2)
    parent = site.run(agent)
    child = parent.children[0]
    assert "Need a person1 " in admin.page("/").text
    assert admin.page("/approvals").ids("loops") == [child.id]
    assert "Nothing needs" not in admin.page("/approvals").text
    assert f"Its child #{child.id} Checker is paused." in admin.page(f"/loops/{parent.id}").text
    site.commit(parent.pause())
    assert "Need a person0 " in admin.page("/").text


def test_a_silent_provider_shows_and_turns_that_were_cut_off_are_no_failures(site, admin, model):
    gates = [Gate(), Gate(), Gate()]
    model.says(*gates)
    agent = site.agent(provider=model.provider())
    paused, stopped, _ = (site.start(agent) for _ in gates)
    worker = site.worker()
    for gate in gates:
        gate.reached()
    assert "over a minute" not in admin.page("/").text
    site.sql("UPDATE solid_loop.messages SET created_at = created_at - interval '5 minutes'")
    text = admin.page("/").text
    assert "for the model to finish: 3, of which 3 with no text yet" in text
    assert "has taken 5 min" in text
    assert "Support has 3 turns with no text" in doctor(site.app, "outages")[0]

    admin.act(f"/loops/{paused.id}/pause")
    admin.act(f"/loops/{stopped.id}/stop")
    worker.stop()
    assert site.sql("SELECT count(*) FROM solid_loop.messages WHERE status = 'failed'") == [(3,)]
    assert "Failed turns0 " in admin.page("/charts").text
    assert "cut off" in admin.page(f"/loops/{paused.id}").text


def test_stop_says_how_many_pending_messages_it_discards(site, admin):
    loop = site.start(site.agent())

    def question():
        return admin.page(f"/loops/{loop.id}").values("hx-confirm")[0]

    assert "pending" not in question()
    site.commit(loop.send("One."), loop.send("Two."))
    assert "2 pending messages are discarded" in question()


def test_notices_name_buttons_and_not_methods(site, admin):
    site.tools.tool(lambda: "42", name="look")
    agents = site.agent("Thrifty", budget=Budget(tokens=1)), site.agent("Brief", max_steps=1)
    script(agents[0], call("look"))
    script(agents[1], call("look"))
    gone = {"error": {"code": "model_not_found", "message": "The model does not exist."}}
    script(retired := site.agent("Retired"), httpx.Response(404, json=gone))
    for loop in (site.run(agent) for agent in (*agents, retired)):
        assert "resume(" in loop.error
        assert "resume(" not in admin.page(f"/loops/{loop.id}").text

    admin.act(f"/loops/{loop.id}/stop")
    assert admin.problem(f"/loops/{loop.id}/resume")[1].endswith("Send it a message to reopen it.")
    admin.act(f"/loops/{loop.id}/freeze")
    assert admin.problem(f"/loops/{loop.id}/messages", content="Hi")[1].endswith(
        "Unfreeze it first."
    )
