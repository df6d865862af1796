"""Agents sign in to the official SDK's OAuth server."""

import base64
import logging
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import pytest
import sqlalchemy as sa
from flask import redirect, request
from markupsafe import Markup
from mcp.shared.auth import OAuthClientInformationFull

from flask_solidloop import ConfigurationError, HttpServer, Loop, McpError, OAuth
from flask_solidloop.engine.oauth import sign_in, waiters
from flask_solidloop.store.models import metadata
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.mcp.authorization_server import Tracker


@pytest.fixture
def tracker():
    with Tracker() as tracker:
        yield tracker


class Scene:
    def __init__(self, site, tracker, **options):
        self.site, self.tracker = site, tracker

        def signed_in():
            if "Anonymous" in request.headers:
                return redirect("/sign-in")
            return site.db.session.get(site.Customer, int(request.headers.get("Customer", 0)))

        blueprint = site.solidloop.oauth_blueprint(principal=signed_in)
        site.app.register_blueprint(blueprint, url_prefix="/connect")
        site.solidloop.admin_auth(lambda request: "staff")
        self.agent = site.agent(mcps=[HttpServer("tracker", tracker.url, oauth=OAuth(**options))])
        self.one, self.two = (site.add(site.Customer()) for _ in range(2))

    def ask(self, customer=None, tool="whoami"):
        script(self.agent, call(tool), "Done.")
        return self.site.run(self.agent, subject=customer or self.one)

    def get(self, url, customer=None, **headers):
        headers["Customer"] = str((customer or self.one).id)
        client = self.site.app.test_client()
        response = self.site.meanwhile(lambda: client.get(url, headers=headers)).result(60)
        return self.site.fresh(response)

    def allow(self, link, customer=None, account="first"):
        """Returns the callback that the authorization server sends the browser to."""
        page = httpx.get(self.get(link, customer).location).headers["location"]
        return httpx.get(f"{page}&account={account}").headers["location"]

    def connect(self, loop, customer=None, account="first"):
        page = self.get(self.allow(loop.authorization_url, customer, account), customer)
        assert (page.status_code, loop.status) == (200, "queued")
        run_jobs()
        return loop

    def grants(self):
        return [name for (name,) in self.site.sql("SELECT principal FROM solid_loop.oauth_grants")]

    def stored_and_shown(self, loop):
        """Every table, every wire log, and the admin's pages about connections and `loop`."""
        seen = [repr(self.site.sql(f"TABLE {t}")) for t in [*metadata.tables, "dramatiq.queue"]]
        loops = self.site.db.session.scalars(sa.select(Loop))
        seen += [e.request + e.response for each in loops for e in each.events]
        for path in "connections", f"loops/{loop.id}", *(f"events/{e.id}" for e in loop.events):
            page = self.get(f"/solidloop/{path}")
            assert page.status_code == 200
            seen.append(page.text)
        return "".join(seen)


@pytest.fixture
def scene(site, tracker):
    return Scene(site, tracker)


def changed(url, **changes):
    address = urlsplit(url)
    query = {k: v for k, v in (dict(parse_qsl(address.query)) | changes).items() if v is not None}
    return address._replace(query=urlencode(query)).geturl()


def test_each_principal_connects_once_for_all_their_loops(scene, tracker):
    first, second, other = scene.ask(), scene.ask(), scene.ask(scene.two)
    assert {loop.wait().waiting_for for loop in (first, second, other)} == {"authorization"}
    assert first.authorization_url == second.authorization_url != other.authorization_url

    script(scene.agent, call("whoami"), "Done.", call("whoami"), "Done.")
    scene.connect(first)
    assert [first.status, second.status, other.status] == ["completed", "completed", "waiting"]
    assert first.authorization_url is None
    script(scene.agent, call("whoami"), "Done.")
    assert scene.connect(other, scene.two, "second").tool_calls[0].result == "second"
    assert scene.ask().tool_calls[0].result == "first"
    assert tracker.counts == {"register": 1, "exchange": 2}


def test_a_token_is_refreshed_when_it_is_due_or_refused(scene, tracker):
    scene.connect(scene.ask())
    skip_time(3590)
    assert 401 not in [event.status_code for event in scene.ask().events]
    assert tracker.counts["refresh"] == 1
    tracker.expire()
    assert scene.ask().tool_calls[0].result == "first"
    assert (tracker.counts["refresh"], tracker.counts["reuse"]) == (2, 0)


def test_a_call_that_meets_a_revoked_grant_waits_and_runs_once(scene, tracker):
    scene.agent.mcps = [HttpServer("tracker", tracker.url, oauth=OAuth(), requires_approval=True)]
    loop = scene.connect(scene.ask())
    tracker.revoke()
    scene.site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    assert (loop.waiting_for, scene.grants(), tracker.calls) == ("authorization", [], [])
    with pytest.raises(McpError, match="connect their account"):
        loop.mcp_sessions[0].call_tool("whoami")
    assert scene.connect(loop, account="again").output == "Done."
    assert tracker.calls == ["again"]


def test_a_client_that_the_issuer_has_forgotten_registers_again(scene, tracker):
    scene.connect(scene.ask())
    tracker.clients.clear()
    tracker.expire()
    assert scene.connect(scene.ask()).output == "Done."
    assert tracker.counts["register"] == 2


def test_a_parent_shows_the_link_of_its_child(scene):
    parent = scene.site.agent("Parent", mcps=[scene.agent.as_tool("Asks.", name="ask")])
    script(parent, call("ask", task="Who am I?"), "Told.")
    script(scene.agent, call("whoami"), "Done.")
    loop = scene.site.run(parent, subject=scene.one)
    assert loop.authorization_url == loop.children[0].authorization_url is not None
    scene.get(scene.allow(loop.authorization_url))
    run_jobs()
    assert loop.output == "Told."


def test_a_worker_finds_a_loop_that_was_locked_at_the_callback(scene):
    loop = scene.ask()
    callback = scene.allow(loop.authorization_url)
    with scene.site.runtime.engine.begin() as host:
        host.execute(sa.select(Loop.id).with_for_update())
        assert scene.get(callback).status_code == 200
        assert loop.waiting_for == "authorization"
    run_jobs()
    assert loop.output == "Done."
    skip_time(waiters.KEPT_FOR * 2)
    run_jobs()
    assert scene.site.sql("SELECT FROM solid_loop.oauth_consents") == []


def test_a_forwarded_link_or_callback_connects_nobody(scene, tracker):
    link = scene.ask().authorization_url
    assert scene.get(link, scene.two).status_code == 403
    assert scene.site.meanwhile(scene.site.app.test_client().get, link).result().status_code == 401
    assert scene.get(link, Anonymous="yes").location == "/sign-in"
    assert scene.get(scene.allow(link), scene.two).status_code == 403
    assert (scene.grants(), tracker.counts["exchange"]) == ([], 0)


def test_a_wrong_state_or_issuer_is_refused_before_the_code_is_used(scene, tracker):
    callback = scene.allow(scene.ask().authorization_url)
    foreign = scene.allow(scene.ask(scene.two).authorization_url, scene.two)
    state, other = (dict(parse_qsl(urlsplit(url).query))["state"] for url in (callback, foreign))
    for changes, status in [
        ({"state": other}, 403),
        ({"state": state[:-3]}, 400),
        ({"state": state + "é"}, 400),
        ({"state": "\0"}, 404),
        ({"state": None}, 404),
        ({"iss": "https://other.example"}, 400),
        ({"iss": None}, 400),
        ({"code": None, "error": "access_denied"}, 400),
    ]:
        assert scene.get(changed(callback, **changes)).status_code == status, changes
    assert (scene.grants(), tracker.counts["exchange"]) == ([], 0)

    assert [scene.get(callback).status_code for _ in range(2)] == [200, 400]
    assert tracker.counts["exchange"] == 1


def test_an_app_on_https_is_its_own_client_id_where_the_issuer_takes_that(scene, tracker):
    tracker.metadata["client_id_metadata_document_supported"] = True
    link = scene.ask().authorization_url

    def client_id(site):
        return dict(parse_qsl(urlsplit(scene.get(site + link).location).query))["client_id"]

    address = client_id("https://shop.example")
    document = scene.site.app.test_client().get(address).json
    assert (document["client_id"], tracker.counts["register"]) == (address, 0)
    assert document["redirect_uris"] == ["https://shop.example/connect/callback"]
    assert client_id("https://localhost") in tracker.clients


def test_an_attempt_expires(scene, monkeypatch):
    monkeypatch.setattr(sign_in, "ATTEMPT_SECONDS", -1)
    assert scene.get(scene.allow(scene.ask().authorization_url)).status_code == 400


def test_next_stays_on_the_site(scene):
    link = scene.ask().authorization_url
    for elsewhere in "https://other.example", "//other.example", "/\\other.example", "/\t/x":
        assert scene.get(changed(link, next=elsewhere)).status_code == 400
    assert scene.get(scene.allow(changed(link, next="/chat?id=7"))).location == "/chat?id=7"


def test_no_secret_is_stored_logged_or_shown(scene, tracker, caplog):
    caplog.set_level(logging.DEBUG, "flask_solidloop")
    loop = scene.ask(tool="leak")
    refused = scene.get(changed(scene.allow(loop.authorization_url), code="a-wrong-code"))
    assert refused.status_code == 502
    assert scene.connect(loop).tool_calls[0].result == "You sent [redacted]"
    tracker.expire()
    assert scene.ask(tool="leak").tool_calls[0].result == "You sent [redacted]"
    tracker.revoke()
    scene.allow(scene.ask().authorization_url)
    scene.connect(scene.ask(scene.two), scene.two)

    seen = caplog.text + refused.text + scene.stored_and_shown(loop)
    assert len(tracker.secrets) > 8
    assert [secret for secret in tracker.secrets if secret in seen] == []


def test_the_admin_shows_who_is_connected(scene, tracker):
    def rows(query=""):
        page = scene.get(f"/solidloop/connections?{query}").text
        return [Markup(row).striptags() for row in page.split("<tr>")[2:]]

    assert rows() == []
    scene.connect(scene.ask())
    scene.agent.mcp_principal = "<i>visitor</i>"
    scene.ask()
    asked, connected = rows()
    assert asked.startswith("<i>visitor</i> tracker waiting")
    assert connected.startswith(
        f"customer {scene.one.id} tracker connected {tracker.issuer} issues"
    )
    assert [len(rows(q)) for q in ("search=Customer:1+tracker", "search=%25", "skip=1")] == [
        1,
        0,
        1,
    ]


def test_disconnect_revokes_and_erase_deletes(scene, tracker):
    site = scene.site
    scene.connect(scene.ask())
    scene.connect(scene.ask(scene.two), scene.two)
    assert not site.solidloop.disconnect(scene.one, "another")
    assert site.solidloop.disconnect(scene.one, "tracker")
    site.commit()
    assert (scene.grants(), tracker.counts["revoke"]) == ([f"customer {scene.two.id}"], 1)
    assert scene.ask().waiting_for == "authorization"

    site.commit(site.solidloop.erase(scene.one), site.solidloop.erase(scene.two))
    assert scene.grants() == site.sql("SELECT FROM solid_loop.oauth_consents") == []


def test_a_new_row_with_an_old_key_gets_no_tokens(scene):
    scene.connect(scene.ask())
    key = scene.one.id
    scene.site.commit(scene.site.db.session.delete(scene.one))
    assert scene.ask(scene.site.add(scene.site.Customer(id=key))).waiting_for == "authorization"


def test_keys_are_rotated(scene):
    scene.connect(scene.ask())
    config, runner = scene.site.app.config, scene.site.app.test_cli_runner()
    old, config["SECRET_KEY"] = config["SECRET_KEY"], "the next key"
    assert "No key opens 3 more" in runner.invoke(args="solidloop reencrypt").output
    config["SECRET_KEY_FALLBACKS"] = [old]
    assert scene.ask().output == "Done."
    assert runner.invoke(args="solidloop reencrypt").output == "Encrypted 3 again.\n"
    config["SECRET_KEY_FALLBACKS"] = None
    assert scene.ask().output == "Done."

    config["SECRET_KEY"] = "a key that opens nothing"
    assert scene.connect(scene.ask()).output == "Done."


def test_keys_of_its_own_outlast_the_secret_key(make_site, tracker):
    scene = Scene(make_site(encryption_keys=f"{'n' * 32}, {'o' * 32}"), tracker)
    scene.connect(scene.ask())
    scene.site.app.config["SECRET_KEY"] = None
    assert scene.ask().output == "Done."
    with pytest.raises(ConfigurationError, match="32 characters") as raised:
        make_site(encryption_keys=["too-short-a-key"])
    assert "too-short" not in str(raised.value)


def test_your_own_client_stays_with_its_issuer(site, tracker, caplog):
    caplog.set_level(logging.DEBUG, "flask_solidloop")
    tracker.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret="our secret",
        redirect_uris=["http://localhost/connect/callback"],
        token_endpoint_auth_method="client_secret_basic",
        scope="issues",
    )
    scene = Scene(site, tracker, client_id="ours", client_secret="our secret")
    loop = scene.connect(scene.ask())
    assert loop.output == "Done."
    assert tracker.counts["register"] == 0

    site.sql("UPDATE solid_loop.oauth_registrations SET issuer = 'https://earlier.example'")
    assert "pass issuer=" in scene.ask(scene.two).error

    seen = scene.stored_and_shown(loop) + caplog.text
    forms = ["our secret", "our+secret", "our%20secret"]
    forms += [base64.b64encode(f"ours:{form}".encode()).decode() for form in forms]
    assert [secret for secret in forms + tracker.secrets if secret in seen] == []


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"issuer": "https://other.example"}, "names another issuer"),
        ({"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({"registration_endpoint": None}, "pass its client_id"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "no public https address"),
    ],
)
def test_metadata_that_cannot_be_used_fails_the_loop(scene, tracker, changes, said):
    tracker.metadata |= changes
    loop = scene.ask()
    assert loop.reason == "mcp_error"
    assert said in loop.error


def test_a_loop_needs_a_principal(scene):
    loop = scene.site.run(scene.agent)
    assert loop.reason == "configuration"
    assert "mcp_principal" in loop.error
