"""A served toolset admits those who have signed in at an authorization server."""

import asyncio
import time
from urllib.parse import parse_qsl, urlsplit

import httpx
import httpx2
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from mcp import Client
from mcp.client.auth import OAuthClientProvider
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata
from mcp_types import ElicitResult

from flask_solidloop import CallContext, ConfigurationError, Event, Toolset, jwt_token
from flask_solidloop.mcp.oauth import verifier
from tests.mcp.authorization_server import Tracker

orders = Toolset("orders")


@orders.tool
def whoami(ctx: CallContext) -> str:
    return f"{ctx.principal}, or {ctx.ask('What shall we call you?')}"


@pytest.fixture(scope="module")
def login():
    with Tracker() as server:
        yield server


@pytest.fixture
def url(host, login):
    url, host.app.secret_key = f"{host.listen()}/mcp", "only for tests"
    users = {"first": "Customer 1"}
    auth = jwt_token(
        issuer=login.issuer, audience=url, scopes="orders", principal=lambda c: users.get(c["sub"])
    )
    host.mount(orders, auth=auth)
    return url


@pytest.fixture
def send(host, login, url):
    def send(**changes):
        token = login.sign(**{"sub": "first", "aud": url, "scope": "orders"} | changes)
        return host.caller(token=token).modern("tools/list")

    return send


class Person:
    """Keeps the official client's tokens, and does what its user would in a browser."""

    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client

    async def open(self, address):
        page = httpx.get(address).headers["location"]
        self.back = httpx.get(f"{page}&account=first").headers["location"]

    async def answer(self, context, params):
        return ElicitResult(action="accept", content={"answer": "One"})

    async def come_back(self):
        return AuthorizationCodeResult(**dict(parse_qsl(urlsplit(self.back).query)))


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_signs_in_and_answers_a_question(host, url, mode):
    person, about = Person(), OAuthClientMetadata(redirect_uris=["http://127.0.0.1/back"])

    async def use():
        auth = OAuthClientProvider(url, about, person, person.open, person.come_back)
        async with (
            httpx2.AsyncClient(auth=auth, timeout=60) as http,
            Client(
                streamable_http_client(url, http_client=http),
                mode=mode,
                elicitation_callback=person.answer,
            ) as client,
        ):
            return (await client.call_tool("whoami")).content[0].text

    assert asyncio.run(use()) == "Customer 1, or One"
    stored = repr([(e.request, e.response, e.request_headers, e.error) for e in host.all(Event)])
    assert person.tokens.access_token not in stored


def test_the_challenge_leads_to_the_metadata(host, login, url):
    response = host.caller(token=None).modern("tools/list")
    address = url.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")
    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"] == (
        f'Bearer scope="orders", resource_metadata="{address}"'
    )
    found = httpx.get(address).json()
    assert (found["resource"], found["authorization_servers"]) == (url, [login.issuer])


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"aud": "https://other.example/mcp"}, "aud"),
        ({"aud": None}, "aud"),
        ({"iss": "https://other.example"}, "iss"),
        ({"exp": 1_000_000_000}, "exp"),
        ({"exp": None}, "exp"),
        ({"nbf": int(time.time()) + 86_400}, "nbf"),
        ({"cnf": {"jkt": "a key"}}, "bound to a key"),
        ({"algorithm": "none"}, "signed"),
        ({"algorithm": "HS256", "key": "k" * 32}, "signed"),
        ({"key": ec.generate_private_key(ec.SECP256R1())}, "signed"),
    ],
)
def test_a_bad_token_is_refused(host, send, changes, why):
    assert send().status_code == 200
    response = send(**changes)
    assert response.status_code == 401
    assert response.www_authenticate["error"] == "invalid_token"
    assert why in host.all(Event)[-1].error


@pytest.mark.parametrize("token", ["opaque", "a.b.c", "W10.W10.W10", "e30.e30.", "." * 9000])
def test_so_is_what_is_no_jwt(host, url, token):
    response = host.caller(token=token).modern("tools/list")
    assert response.www_authenticate["error"] == "invalid_token"


def test_a_missing_scope_or_account_is_403(send, url):
    response = send(scope="issues")
    assert (response.status_code, response.www_authenticate["error"]) == (403, "insufficient_scope")
    assert send(scope=None, scp=["issues", "orders"], aud=["another", url]).status_code == 200
    response = send(sub="a stranger")
    assert (response.status_code, response.headers.get("WWW-Authenticate")) == (403, None)


def test_a_new_key_is_fetched_but_not_for_each_unknown_one(login, send, monkeypatch):
    assert send().status_code == 200
    fetched = login.counts["keys"]
    monkeypatch.setattr(login, "key", ec.generate_private_key(ec.SECP256R1()))
    monkeypatch.setattr(login, "key_id", "second")
    monkeypatch.setattr(verifier, "FETCH_INTERVAL", 3600)
    assert (send().status_code, login.counts["keys"]) == (401, fetched)
    monkeypatch.setattr(verifier, "FETCH_INTERVAL", 0)
    assert [send().status_code, send().status_code] == [200, 200]
    assert login.counts["keys"] == fetched + 1


def test_known_keys_outlast_an_outage_for_a_while(login, send, monkeypatch):
    assert send().status_code == 200
    monkeypatch.setitem(login.metadata, "jwks_uri", f"{login.issuer}/gone")
    monkeypatch.setattr(verifier, "FETCH_INTERVAL", 0)
    monkeypatch.setattr(verifier, "FRESH_SECONDS", 0)
    assert send().status_code == 200
    monkeypatch.setattr(verifier, "STALE_SECONDS", 0)
    assert send().status_code == 503


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"issuer": "http://login.example"}, "issuer of jwt_token must be an https URL"),
        ({"audience": "api://orders"}, "pass resource="),
        ({"principal": lambda: None}, "function of the claims"),
    ],
)
def test_a_mistake_is_named(changes, said):
    with pytest.raises(ConfigurationError, match=said):
        jwt_token(**{"issuer": "https://login.example", "audience": "https://a.example"} | changes)
