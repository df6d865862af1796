"""What a user, a model, a tool or a client wrote stays text."""

import json
import os
import subprocess

import pytest

from flask_solidloop import Call, Event, Image, bearer_token
from flask_solidloop.admin import curl, formats, selects
from flask_solidloop.store.states import EventKind
from flask_solidloop.testing import call, script
from flask_solidloop.web.markdown import markdown
from tests.admin.scene import KEY, MARKUP, pages, stage
from tests.admin.visitor import Page

QUOTES = """it's "$(touch made)" `touch made`; $HOME \\ ! '' é\n@/nowhere"""


def assert_inert(page):
    for tag, attributes in page.elements:
        assert tag not in ("iframe", "style", "object", "base", "marquee"), tag
        assert not [name for name in attributes if name.startswith(("on", "hx-on", "style"))]
        if tag in ("script", "img"):
            assert attributes["src"].startswith("/solidloop/static/")
    for url in page.values("href", "action", "hx-get", "hx-post"):
        assert url.startswith(("/solidloop/", "#main", "https://example.com/track")), url


def test_markup_stays_text_on_every_page(site, admin):
    scene = stage(site, MARKUP)
    site.solidloop.admin_auth(lambda request: 'staff"><marquee>')
    server = f"/servers/{scene.waiting.mcp_sessions[0].id}"
    seen = {name: admin.page(path) for name, path in pages(site, scene).items()}
    seen |= {
        "changes": admin.page(f"/loops/{scene.waiting.id}/changes"),
        "filtered": admin.page("/loops", search=MARKUP, agent=MARKUP, subject=MARKUP),
        "bad filter": Page(admin.get("/solidloop/loops", query_string={"status": MARKUP}).text),
        "offers": Page(admin.act(f"{server}/offers").text),
        "resource": Page(admin.act(f"{server}/resources", uri="shop://policy").text),
        "fault": Page(admin.act(f"{server}/tools", name=MARKUP).text),
    }
    for page in seen.values():
        assert_inert(page)
        assert "<marquee" not in page.html
        assert KEY not in page.html
    without = {name for name, page in seen.items() if "<script>" not in page.text}
    assert without - {"limits", "actions"} <= {
        "new",
        "servers",
        "spend",
        "events",
        "event-mcp",
        "filtered",
        "bad filter",
    }


@pytest.mark.parametrize(
    "text",
    [
        "[x](javascript:alert(1))",
        "[x](JaVa&#115;cript:alert(1))",
        "<javascript:alert(1)>",
        "[x](data:text/html,hello)",
        "[x]: vbscript:go\n\n[x]",
        "[Approve](/solidloop/calls/1)",
        "[x](//images.example/a)",
        "![x](https://images.example/a.png?secret=1)",
        "![<b>][1]\n\n[1]: https://images.example/a.png",
        '<a href="https://images.example">x</a>',
    ],
)
def test_markdown_makes_no_image_and_no_link_that_runs(text):
    assert {tag for tag, _ in Page(markdown(text)).elements} == {"p"}


@pytest.mark.parametrize(
    "text",
    [
        "[source]: https://example.com/track 'Kept'",
        "".join(f"{'  ' * depth}- item\n" for depth in range(12)) + "\nKept",
        "> " * 30 + "Kept",
    ],
)
def test_markdown_drops_no_passage(text):
    assert "Kept" in Page(markdown(text)).text


def test_an_attachment_is_shown_only_if_it_cannot_run(site, admin):
    drawing, photo = Image(b"<svg onload='x'/>", "image/svg+xml"), Image(b"\x89PNG", "image/png")
    path = f"/solidloop/messages/{site.start(site.agent(), [drawing, photo]).messages[0].id}"
    first, second, third = (admin.get(f"{path}/attachments/{index}") for index in range(3))
    assert (first.mimetype, first.data) == ("application/octet-stream", drawing.data)
    assert first.headers["Content-Disposition"].startswith("attachment")
    assert (second.mimetype, third.status_code) == ("image/png", 404)


@pytest.mark.parametrize("length", [0, selects.EXCERPT])
def test_an_approver_sees_marks_that_hide_or_reorder_text(site, admin, length):
    site.tools.tool(lambda to, note: "Paid.", name="pay", requires_approval=True)
    agent = site.agent()
    arguments = {"to": "Zoë\u202e\u200b\U000e0041\U000e0100", "note": "x" * length}
    script(agent, Call("", "pay", json.dumps(arguments, ensure_ascii=False)))
    for path in f"/loops/{site.run(agent).id}", "/approvals":
        assert r'"Zoë\u202e\u200b\udb40\udc41\udb40\udd00"' in admin.page(path).text


@pytest.mark.parametrize("text", ["1.10", "12e345", "[1] A note"])
def test_a_result_that_only_looks_like_json_is_shown_as_it_is(text):
    assert formats.pretty(text) == text


def test_characters_that_no_database_or_page_can_hold_break_no_page(site, admin):
    odd = "a\0b\ud800c"
    site.app.register_blueprint(site.tools.blueprint(auth=bearer_token(KEY)), url_prefix="/mcp")
    schema = {"type": "object", "properties": {"text": {"description": "a\0b"}}}
    site.tools.tool(lambda text: odd, name="echo", input_schema=schema, requires_approval=True)
    agent = site.agent()
    script(agent, [odd, Call("", "echo", json.dumps({"text": odd})), call("echo", text="a\0b")])
    loop = site.run(agent, [odd, Image(b"\x89PNG", "image/png")])
    for name in odd, "a\0b":
        client = {"protocolVersion": "2025-11-25", "clientInfo": {"name": name}}
        opening = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": client}
        admin.post("/mcp", json=opening, headers={"Authorization": f"Bearer {KEY}"})

    admin.page("/approvals")
    admin.act(f"/servers/{loop.mcp_sessions[0].id}/tools", name="echo", json='{"text": "\\u0000"}')
    for kind in "loops", "messages", "calls", "events", "servers", "clients":
        listed = admin.page(f"/{kind}").ids(kind)
        assert listed
        for row_id in listed:
            admin.page(f"/{kind}/{row_id}")


@pytest.mark.parametrize("length", [1, curl.LONGEST_BODY])
def test_the_curl_command_repeats_the_request_and_holds_no_key(
    site, admin, model, tmp_path, length
):
    headers = {"X-Note": QUOTES.partition(" é")[0], "X-Team-Token": "team-secret-1"}
    agent = site.agent(provider=model.provider(api_key=KEY, headers=headers))
    model.says("First.", "Again.")
    (event,) = (e for e in site.run(agent, QUOTES + "x" * length).events if e.kind == "model")
    command = curl.command(event, event.request)
    assert " ".join(command.split()) in admin.page(f"/events/{event.id}").text
    assert KEY not in command
    assert "team-secret-1" not in command

    body = tmp_path / curl.body_file(event)
    body.write_bytes(admin.get(f"/solidloop/events/{event.id}/request").data)
    env = {
        "PATH": os.environ["PATH"],
        "X_NOTE": headers["X-Note"],
        "API_KEY": "a key",
        "X_TEAM_TOKEN": "a token",
    }
    ran = subprocess.run(
        ["sh", "-c", f"{command} --verbose"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert "Again." in ran.stdout
    assert model.requests == [json.loads(event.request)] * 2
    for line in "authorization: Bearer a key", "token: a token", f"x-note: {headers['X-Note']}":
        assert f"{line}\n" in ran.stderr
    assert list(tmp_path.iterdir()) == [body]


def test_a_key_in_the_address_becomes_a_variable_and_a_control_character_is_not_pasted():
    event = Event(id=7, kind=EventKind.MODEL, request_headers={})
    event.url = "http://model.test/a'b?key=[redacted]&alt=sse"
    address, body = curl.command(event, "\x1b[2J").split(" \\\n  ")
    assert address.endswith("""--url 'http://model.test/a'"'"'b?key='"$API_KEY"'&alt=sse'""")
    assert body == "--data-binary @event-7-request.json"


def test_the_curl_command_keeps_a_method_that_is_not_post():
    event = Event(kind="inbound", method="DELETE", request_headers={"accept": "*/*"})
    assert "--request DELETE" in curl.command(event, "")
