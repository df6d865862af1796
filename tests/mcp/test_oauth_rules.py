"""The parts of OAuth that need no authorization server, or one that a test writes itself."""

import subprocess
import sys
from ipaddress import ip_address

import pytest
from flask import request

from flask_solidloop import ConfigurationError, HttpServer, OAuth
from flask_solidloop.mcp.oauth import addresses
from flask_solidloop.mcp.oauth.addresses import OAuthError, Reach
from flask_solidloop.mcp.oauth.discovery import Challenge
from flask_solidloop.testing import call, run_jobs, script, skip_time
from flask_solidloop.web.auth import Challenged

NAMES = {
    "public.test": ["8.8.8.8"],
    "inside.test": ["10.0.0.7"],
    "both.test": ["8.8.8.8", "10.0.0.7"],
}


@pytest.fixture
def names(monkeypatch):
    """Stands in for DNS. `check` and `reach_of` connect to nothing."""
    real = addresses.resolve
    monkeypatch.setattr(
        addresses, "resolve", lambda h: [*map(ip_address, NAMES[h])] if h in NAMES else real(h)
    )


@pytest.mark.parametrize(
    ("server", "named", "is_allowed"),
    [
        ("https://public.test", "https://public.test/token", True),
        ("https://public.test", "http://public.test/token", False),
        ("https://public.test", "https://inside.test", False),
        ("https://public.test", "https://both.test", False),
        ("https://public.test", "https://127.0.0.1", False),
        ("https://public.test", "https://[::ffff:10.0.0.7]", False),
        ("https://public.test", "https://user@public.test", False),
        ("https://public.test", "file:///etc/hosts", False),
        ("https://public.test", ["https://public.test"], False),
        ("https://both.test", "https://inside.test", False),
        ("https://inside.test", "https://inside.test", True),
        ("https://inside.test", "http://inside.test", False),
        ("http://inside.test", "http://127.0.0.1", True),
        ("http://127.0.0.1", "https://public.test", True),
        ("http://127.0.0.1", "http://public.test", False),
        ("http://127.0.0.1", "http://169.254.0.7", False),
    ],
)
def test_where_metadata_may_send_us(names, server, named, is_allowed):
    reach = addresses.reach_of(server)
    if is_allowed:
        assert addresses.check(named, reach) == named
    else:
        with pytest.raises(OAuthError, match="no public https address"):
            addresses.check(named, reach)


def test_a_fetch_is_bounded_and_follows_no_redirect(host):
    host.app.add_url_rule("/large", "large", lambda: " " * (addresses.MAX_DOCUMENT_BYTES + 1))
    host.app.add_url_rule("/moved", "moved", lambda: ("", 307, {"Location": "/large"}))
    url = host.listen()
    assert addresses.fetch("GET", f"{url}/moved", Reach.PRIVATE) == (307, {})
    with pytest.raises(OAuthError, match="over 1 MiB"):
        addresses.fetch("GET", f"{url}/large", Reach.PRIVATE)
    with pytest.raises(OAuthError, match="no public https address"):
        addresses.fetch("GET", f"{url}/moved", Reach.PUBLIC)


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("", Challenge()),
        ("Bearer", Challenge()),
        ('bearer Scope="a b",error=invalid_token', Challenge("invalid_token", ["a", "b"])),
        ('DPoP scope="x", Bearer resource_metadata="https://m"', Challenge(None, [], "https://m")),
        ('Bearer error_description="no scope=x, sorry", scope="a"', Challenge(None, ["a"])),
    ],
)
def test_a_challenge_is_read(header, expected):
    assert Challenge.parse(header) == expected


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: OAuth(client_secret="hidden"), "needs its client_id"),
        (lambda: OAuth(machine=True, client_id="ours"), "client_secret"),
        (lambda: OAuth(client_id="ours", client_secret="hid\nden"), "one line"),
        (lambda: OAuth(scopes=[7]), "scopes must be"),
        (lambda: HttpServer("a", "https://a.example", oauth=OAuth), "must be OAuth"),
        (lambda: HttpServer("a", "https://a.example", oauth=OAuth(), token="t"), "Remove one"),
    ],
)
def test_a_mistake_is_named(make, said):
    with pytest.raises(ConfigurationError, match=said):
        make()


def test_scopes_are_read_as_people_write_them():
    assert OAuth(scopes=" a, b\n").scopes == OAuth(scopes=("a", "b", "a")).scopes == ["a", "b"]


def test_the_libraries_are_not_imported_until_they_are_used():
    check = "import sys, flask_solidloop; sys.exit(bool({'authlib', 'joserfc'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_machine_signs_in_for_all_loops_and_waits_out_an_outage(site, host):
    issued, answers = [], [({"error": "temporarily_unavailable"}, 400), ("", 503)]
    site.tools.tool(lambda: "Synced.", name="sync")

    def auth(token, request):
        if token not in issued[-1:]:
            raise Challenged(401, "Expired.", 'Bearer scope="sync"')
        return "machine"

    @host.app.get("/.well-known/oauth-authorization-server")
    def metadata():
        return {"issuer": url, "token_endpoint": f"{url}/token"}

    @host.app.post("/token")
    def token():
        assert (request.authorization.username, request.authorization.password) == ("ours", "s")
        wanted = {"grant_type": "client_credentials", "scope": "sync", "resource": f"{url}/mcp"}
        assert request.form.to_dict() == wanted
        if answers:
            return answers.pop()
        issued.append(f"token-{len(issued)}")
        return {"access_token": issued[-1], "token_type": "Bearer", "expires_in": "600"}

    host.mount(site.tools, auth=auth)
    url, oauth = host.listen(), OAuth(machine=True, client_id="ours", client_secret="s")
    agent = site.agent(mcps=[HttpServer("erp", f"{url}/mcp", oauth=oauth)])

    def run(subject):
        script(agent, call("sync"), "Done.")
        return site.run(agent, subject=subject)

    loop = run(None)
    for _ in range(2):
        assert loop.waiting_for == "retry"
        skip_time(10)
        run_jobs()
    assert loop.output == run(site.add(site.Customer())).output == "Done."
    assert len(issued) == 1
    skip_time(600)
    assert (run(None).output, len(issued)) == ("Done.", 2)
    answers.append(({"error": "invalid_client"}, 401))
    skip_time(600)
    assert "invalid_client" in run(None).error
