"""Walks every route with each right missing, and as the operator of another tenant."""

from collections import defaultdict
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from flask_solidloop import ConfigurationError, Limit, Operator
from flask_solidloop.admin import rights
from flask_solidloop.admin.operator import RIGHTS
from flask_solidloop.testing import call, script
from tests.admin.scene import pages, stage
from tests.admin.visitor import OWN, STAFF, Page, Visitor

# What an operator of another tenant gets: a 404, a 403, a page with nothing of others in it, or
# word that no loop matches.
ROW, FLEET, LIST, NONE = 404, 403, 200, 409

# Every route of the admin: its right, what kind it is, and an address of it in the scene.
ROUTES = {
    "static": ("view", LIST, "GET /static/icon.svg"),
    "overview": ("view", LIST, "GET /"),
    "trends": ("view", LIST, "GET /charts"),
    "alerts": ("view", LIST, "GET /alerts"),
    "spend": ("view", LIST, "GET /spend?by=agent"),
    "limits": ("view", FLEET, "GET /limits"),
    "loops": ("view", LIST, "GET /loops"),
    "loop": ("view", ROW, "GET /loops/{loop}"),
    "changes": ("view", ROW, "GET /loops/{loop}/changes"),
    "stream": ("view", ROW, "GET /loops/{loop}/stream"),
    "messages": ("view", LIST, "GET /messages?loop={loop}"),
    "message": ("view", ROW, "GET /messages/{message}"),
    "message_part": ("view", ROW, "GET /messages/{message}/text"),
    "attachment": ("view", ROW, "GET /messages/{photo}/attachments/0"),
    "calls": ("view", LIST, "GET /calls"),
    "call": ("view", ROW, "GET /calls/{call}"),
    "call_arguments": ("view", ROW, "GET /calls/{call}/arguments"),
    "call_preview": ("view", ROW, "GET /calls/{call}/preview"),
    "approvals": ("view", LIST, "GET /approvals?shown={call}"),
    "decide": ("approve", ROW, "POST /calls/{call}/approve"),
    "answer": ("control", ROW, "POST /calls/{asking}/decline"),
    "new_loop": ("control", FLEET, "GET /loops/new"),
    "start": ("control", FLEET, "POST /loops"),
    "send": ("control", ROW, "POST /loops/{loop}/messages"),
    "cancel": ("control", ROW, "POST /messages/{pending}/cancel"),
    "fork": ("control", ROW, "POST /messages/{message}/fork"),
    "confirm_rewind": ("control", ROW, "GET /messages/{photo}/confirm-rewind"),
    "rewind": ("control", ROW, "POST /messages/{answer}/rewind"),
    "control": ("control", ROW, "POST /loops/{loop}/pause"),
    "resume": ("control", ROW, "POST /loops/{loop}/resume"),
    "actions": ("view", LIST, "GET /actions"),
    "bulk": ("view", ROW, "GET /bulk/1"),
    "count_bulk": ("control", NONE, "POST /bulk/stop"),
    "confirm_bulk": ("control", ROW, "POST /bulk/1/confirm"),
    "cancel_bulk": ("control", ROW, "POST /bulk/1/cancel"),
    "events": ("debug", LIST, "GET /events"),
    "event": ("debug", ROW, "GET /events/{event}"),
    "event_request": ("debug", ROW, "GET /events/{event}/request"),
    "event_response": ("debug", ROW, "GET /events/{event}/response"),
    "servers": ("debug", LIST, "GET /servers"),
    "server": ("debug", ROW, "GET /servers/{server}"),
    "call_tool": ("debug", ROW, "POST /servers/{server}/tools"),
    "get_prompt": ("debug", ROW, "POST /servers/{server}/prompts"),
    "read_resource": ("debug", ROW, "POST /servers/{server}/resources"),
    "offers": ("debug", ROW, "POST /servers/{server}/offers"),
    "connections": ("debug", FLEET, "GET /connections"),
    "clients": ("debug", FLEET, "GET /clients"),
    "client": ("debug", FLEET, "GET /clients/1"),
}
FORM = {"agent": "Support", "content": "Hello", "name": "find_order", "uri": "shop://policy"}


def visit(site, name=STAFF, **options):
    site.solidloop.admin_auth(lambda request: Operator(name, **options))
    return Visitor(site)


def ask(visitor, address, **ids):
    method, path = address.format(**ids).split()
    form = FORM if method == "POST" else None
    return visitor.open(f"/solidloop{path}", method=method, data=form, headers=OWN)


def stage_for_acme(site):
    """Returns the scene, and the ids that the addresses take."""
    scene = stage(site)
    site.sql("UPDATE solid_loop.loops SET tenant = 'acme'")
    site.sql("UPDATE solid_loop.charges SET tenant = 'acme'")
    staff = visit(site, can=RIGHTS, tenants=["acme"])
    staff.act("/bulk/pause")
    staff.act(f"/loops/{scene.failed.id}/freeze")
    loop = site.fresh(scene.waiting)
    rows = {
        "loop": loop,
        "message": loop.messages[0],
        "photo": scene.completed.messages[0],
        "answer": scene.completed.messages[-1],
        "pending": loop.pending_messages[0],
        "call": loop.pending_approvals[0],
        "asking": scene.asking.pending_questions[0],
        "event": loop.events[-1],
        "server": loop.mcp_sessions[0],
    }
    return scene, {name: row.id for name, row in rows.items()}


def everything_stored(site):
    tables = site.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'solid_loop'")
    return [site.sql(f"SELECT t::text FROM solid_loop.{name} t ORDER BY 1") for (name,) in tables]


def test_every_route_is_listed_here_and_declares_its_right(site):
    rules = [
        rule for rule in site.app.url_map.iter_rules() if rule.endpoint.startswith("solidloop.")
    ]
    assert sorted(rule.endpoint.removeprefix("solidloop.") for rule in rules) == sorted(ROUTES)
    for endpoint, (_, _, address) in ROUTES.items():
        method, path = address.format_map(defaultdict(lambda: 1)).split()
        found = site.app.url_map.bind("").match(f"/solidloop{urlsplit(path).path}", method)
        assert found[0] == f"solidloop.{endpoint}"
    with pytest.raises(TypeError, match="needs right="):
        rights.GuardedBlueprint("more", __name__).get("/new")(lambda: "")


@pytest.mark.parametrize("missing", RIGHTS)
def test_a_missing_right_refuses_its_routes_and_hides_their_buttons(site, missing):
    scene, ids = stage_for_acme(site)
    visitor, before = visit(site, can=set(RIGHTS) - {missing}), everything_stored(site)
    refused = {name for name, (right, *_) in ROUTES.items() if missing in (right, "view")}
    for name in refused:
        assert ask(visitor, ROUTES[name][2], **ids).status_code == 403, name
    assert everything_stored(site) == before
    if missing != "view":
        assert not refused & offered(site, visitor, scene)
    for name, (_, _, address) in ROUTES.items():
        if name not in refused:
            assert ask(visitor, address, **ids).status_code < 400, name


def offered(site, visitor, scene):
    """The routes that any page links or posts to."""
    found, routes = set(), site.app.url_map.bind("")
    for path in *pages(site, scene).values(), "/solidloop/alerts", "/solidloop/bulk/1":
        page = Page(visitor.get(path).text)
        for method, names in ("GET", ["href", "hx-get"]), ("POST", ["hx-post"]):
            urls = (urlsplit(url).path for url in page.values(*names) if url.startswith("/"))
            found |= {routes.match(url, method)[0].removeprefix("solidloop.") for url in urls}
    assert {"loop", "call", "spend"} < found
    return found


def test_an_operator_of_another_tenant_finds_no_trace_of_this_one(site):
    lists = [address for _, kind, address in ROUTES.values() if kind == LIST]
    lists += ["GET /loops?tenant=acme", "GET /spend?tenant=acme", "GET /events?kind=inbound"]
    lists += ["GET /messages", "GET /calls?status=completed", "GET /loops?search=order"]
    scene, ids = stage_for_acme(site)
    visitor = visit(site, can=RIGHTS, tenants=["globex"])
    before = everything_stored(site)
    for name, (_, kind, address) in ROUTES.items():
        assert ask(visitor, address, **ids).status_code == kind, name
    assert everything_stored(site) == before

    def read(address):
        text = Page(ask(visitor, address, **ids).text).text
        return text.partition(" UTC")[0] if "charts" in address else text  # Its axis moves.

    with_acme = [read(address) for address in lists]
    fleet = {name for name, (_, kind, _) in ROUTES.items() if kind == FLEET}
    assert not fleet & offered(site, visit(site, can=RIGHTS, tenants=["acme"]), scene)
    visitor = visit(site, can=RIGHTS, tenants=["globex"])
    for table in "loops", "charges", "events", "bulk_actions":
        site.sql(f"DELETE FROM solid_loop.{table}")
    assert with_acme == [read(address) for address in lists]


def test_an_operator_of_a_tenant_has_all_of_its_own(site):
    scene, ids = stage_for_acme(site)
    visitor = visit(site, can=RIGHTS, tenants=["acme", 7])
    agent = site.agent("Other", limits=[Limit("seats", concurrent=1)])
    script(agent, call("refund", number=1, amount=1, reason=""), httpx.Response(400), "Done.")
    strangers = {site.run(agent, tenant=tenant).id for tenant in ("globex", "globex", None)}

    listed = visitor.page("/loops").ids("loops")
    assert scene.waiting.id in listed
    assert not strangers & set(listed)
    assert "completed2 failed1" in visitor.page("/").text
    assert "Workers" not in visitor.page("/").text
    assert "Failed turns1 " in visitor.page("/charts").text
    assert visitor.page("/alerts").text.endswith("2")
    assert "Other" not in visitor.page("/spend", by="agent").text
    for name, (_, kind, address) in ROUTES.items():
        assert (ask(visitor, address, **ids).status_code < 400) == (kind != FLEET), name
    assert visit(site, tenants=[]).page("/loops").ids("loops") == []


def test_an_operator_is_a_row_or_a_name_and_only_views_by_default(site):
    customer_id, loop = site.add(site.Customer()).id, site.start(site.agent())
    site.solidloop.admin_auth(lambda _: Operator(site.db.session.get(site.Customer, customer_id)))
    assert f"customer {customer_id}" in Visitor(site).page("/loops").text
    status, text = Visitor(site).problem(f"/loops/{loop.id}/stop")
    assert (status, "the right to control" in text) == (403, True)
    for nobody in None, "", SimpleNamespace(is_authenticated=False), Operator(STAFF):
        assert visit(site, nobody, can=RIGHTS).get("/solidloop/").status_code == 403


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"can": ["view", "aprove"]}, "Did you mean 'approve'"),
        ({"can": None}, "a list of rights"),
        ({"can": {"view": True, "debug": False}}, "a list of rights"),
        ({"tenants": "acme"}, "takes a list"),
        ({"tenants": [None]}, "no None"),
        ({"tenants": [object()]}, "is no tenant"),
    ],
)
def test_a_mistaken_operator_lets_nobody_in(site, options, told):
    with pytest.raises(ConfigurationError, match=told):
        visit(site, **options).get("/solidloop/")
