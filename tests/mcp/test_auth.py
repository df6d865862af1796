"""Who gets in."""

from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from flask import abort, redirect

from flask_solidloop import CallContext, ConfigurationError, Event, Toolset, bearer_token
from flask_solidloop.web.inbound_log import RefusalLogLimit
from tests.mcp.host import SECRET

shop = Toolset("shop")


@shop.tool
def whoami(ctx: CallContext):
    return getattr(ctx.principal, "text", ctx.principal)


def test_leaving_auth_out_fails_at_start_up():
    with pytest.raises(TypeError, match="auth"):
        shop.blueprint()
    for auth in [None, SECRET, bearer_token, lambda token: True]:
        with pytest.raises(ConfigurationError, match=r"function of \(token, request\)"):
            shop.blueprint(auth=auth)


@pytest.mark.parametrize("secret", ["", "  ", None, "geheim-ü"])
def test_a_secret_that_protects_nothing_is_refused(secret):
    with pytest.raises(ConfigurationError, match="cannot be empty"):
        bearer_token(secret)


def test_only_the_secret_gets_in(host):
    host.mount(shop, auth=bearer_token(f"{SECRET}\n"))
    stranger = host.caller(token=None)
    for header in [f"Bearer {SECRET}", f"bearer  {SECRET} "]:
        assert stranger.modern("tools/list", {"Authorization": header}).status_code == 200
    for header in [None, "Bearer", "Bearer ", SECRET, f"Basic {SECRET}", f"Bearer {SECRET}x"]:
        response = stranger.modern("tools/list", {"Authorization": header})
        assert (response.status_code, response.data) == (401, b"")
        assert response.headers["WWW-Authenticate"] == "Bearer"


def test_whatever_may_mean_no_keeps_the_caller_out(host, caplog):
    answers = {
        "none": lambda: None,
        "false": lambda: False,
        "empty": lambda: "",
        "redirect": lambda: redirect("/login"),
        "view": lambda: ("Go away", 401),
        "any status": lambda: ({"error": "Slow down"}, 429),
        "status line": lambda: ("Go away", "401 UNAUTHORIZED"),
        "statement": lambda: sa.select(Event).where(sa.false()),
        "rows": lambda: host.db.session.scalars(sa.select(Event).where(sa.false())),
        "query": lambda: host.db.session.query(Event).filter(sa.false()),
        "old style": lambda: SimpleNamespace(is_authenticated=lambda: False),
        "pair": lambda: (False, "expired"),
        "anonymous": lambda: SimpleNamespace(is_authenticated=False),
        "abort": lambda: abort(401),
        SECRET: lambda: {}[SECRET],
    }

    async def auth(token, request):
        return answers[token]()

    host.mount(shop, auth=auth)
    for token in answers:
        assert host.caller(token=token).modern("tools/list").status_code == 401, token
    assert host.all(Event)[-1].error == "auth raised KeyError."
    assert "KeyError: '[redacted]'" in caplog.text


def test_a_row_is_the_principal_and_the_events_subject(host):
    with host.app.app_context():
        host.db.session.add(host.Note(text="ada"))
        host.db.session.commit()
    host.mount(shop, auth=lambda token, request: host.Note.query.filter_by(text=token).first())
    assert host.caller(token="ada").call("whoami")["content"][0]["text"] == "ada"
    [event] = host.all(Event)
    assert (event.by, event.subject_type, event.subject_id) == ("note 1", "note", "1")


def test_toolsets_mount_side_by_side_each_with_its_own_auth(host):
    staff = Toolset("staff")
    staff.tool(lambda: "done", name="purge")
    host.mount(shop, "/mcp/shop")
    host.mount(staff, "/mcp/staff", auth=bearer_token("for-staff-only"))
    assert host.caller("/mcp/staff").modern("tools/list").status_code == 401
    assert "error" in host.caller("/mcp/shop").modern("tools/call", name="purge").json
    assert not host.caller("/mcp/staff", "for-staff-only").call("purge")["isError"]


def test_a_page_of_another_origin_is_refused(host):
    caller = host.mount(shop, allowed_origins=["https://App.example.com:443/"])
    for origin, status in {
        "https://app.example.com": 200,
        "http://localhost:6274": 200,
        "http://[::1]": 200,
        "http://app.example.com": 403,
        "http://localhost.example.com": 403,
        "null": 403,
    }.items():
        assert caller.modern("tools/list", {"Origin": origin}).status_code == status, origin
    with pytest.raises(ConfigurationError, match="List each in full"):
        shop.blueprint(auth=bearer_token(SECRET), allowed_origins=["*"])


def test_a_flood_of_refusals_does_not_fill_the_database(host, monkeypatch):
    caller, stranger = host.mount(shop), host.caller(token="wrong")
    monkeypatch.setattr(RefusalLogLimit, "SECONDS_EACH", 1e9)
    for _ in range(RefusalLogLimit.BURST + 20):
        stranger.modern("tools/list")
    caller.post({})
    assert [event.status_code for event in host.all(Event)] == [401] * RefusalLogLimit.BURST + [400]

    monkeypatch.setattr(RefusalLogLimit, "SECONDS_EACH", 1e-9)
    stranger.modern("tools/list")
    assert "20 before it were not stored" in host.all(Event)[-1].error
