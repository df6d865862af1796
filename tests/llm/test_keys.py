"""Where a key goes, and where it never does."""

import base64
import json
import logging
import traceback
from urllib.parse import quote

import httpx
import pytest

from flask_solidloop import ConfigurationError, Provider
from flask_solidloop.testing import call
from tests.llm.asking import DIALECTS, each_dialect, failure, http_sent, stream, through_retries

KEY = "sk-key/0123456789"
SECRETS = [KEY, "password-0123456789", "query-0123456789", "header-0123456789", "body-0123456789"]
VARIABLES = dict(zip(DIALECTS, ["OPENAI", "OPENAI", "ANTHROPIC", "GEMINI"], strict=True))
TELLTALES = ["0123456789", base64.b64encode(f"me:{SECRETS[1]}".encode()).decode()]


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in "OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "GOOGLE_GEMINI":
        monkeypatch.delenv(f"{name}_API_KEY", raising=False)
        monkeypatch.delenv(f"{name}_BASE_URL", raising=False)


def laden(gateway, dialect):
    return gateway.provider(
        dialect,
        base_url=gateway.url.replace("//", f"//me:{SECRETS[1]}@") + f"?key={SECRETS[2]}",
        api_key=KEY,
        headers={"X-Gateway-Token": SECRETS[3]},
        params={"upstream": [{"subscription_key": SECRETS[4]}]},
    )


def echoes(gateway):
    """Each way in which a server may repeat what it was sent."""

    def heard():
        request = gateway.requests[-1]
        return f"{request.url} {dict(request.headers)} {request.content.decode()[:500]} {KEY}"

    return [
        lambda _: httpx.Response(500, html=f"<pre>{heard()}</pre>", headers={"x-echo": KEY}),
        lambda _: stream({"error": {"message": heard()}}),
        lambda _: httpx.Response(503, content=f'{{"error": "{KEY}"}}'.replace("/", r"\/")),
        lambda _: httpx.Response(401, json={"error": {"message": heard()}}),
    ]


def everything_stored(site):
    tables = """SELECT table_schema || '.' || table_name FROM information_schema.tables
                WHERE table_schema IN ('solid_loop', 'dramatiq')"""
    rows = [row for (table,) in site.sql(tables) for row in site.sql(f"SELECT * FROM {table}")]
    return repr([tuple(row) for row in rows])


@each_dialect
def test_no_key_is_in_any_table_log_line_error_or_repr(site, gateway, caplog, dialect):
    caplog.set_level(logging.DEBUG, logger="flask_solidloop")
    caplog.set_level(logging.INFO)
    caplog.handler.setLevel(logging.DEBUG)
    provider, reprs = laden(gateway, dialect), []

    @site.solidloop.llm_middlewares.use
    def look(turn, call_next):
        reprs.append(repr([turn, turn.provider, turn.agent, turn.request, turn.loop]))
        call_next(turn)

    gateway.says(call("look"), *echoes(gateway))
    loop = through_retries(site, site.run(site.agent(provider=provider)))

    assert "HTTP 401" in loop.error
    sent = gateway.requests[0]
    assert all(s in f"{sent.url} {sent.headers.raw} {sent.content}" for s in [KEY, *SECRETS[2:]])
    stored = everything_stored(site)
    assert "[redacted]" in stored
    events = "".join(event.request + event.response for event in loop.events)
    for place in stored, events, caplog.text, *reprs:
        assert not [telltale for telltale in TELLTALES if telltale in place]


@pytest.mark.parametrize("start", ['a"b', "a\\b", "ä/b", "a+b/c="])
def test_a_secret_is_masked_as_json_and_addresses_spell_it(site, gateway, start):
    secret = f"{start}-0123456789"
    provider = gateway.provider("openai", params={"password": secret})
    echo = json.dumps({"error": f"{secret} ?x={quote(secret, safe='')} ?y={quote(secret)}"})
    gateway.says(httpx.Response(401, content=echo))
    loop = site.run(site.agent(provider=provider))

    assert loop.error.count("[redacted]") == 3
    assert TELLTALES[0] not in "".join(event.request + event.response for event in loop.events)


def test_no_key_is_in_a_traceback(gateway):
    moved = httpx.Response(301, headers={"location": f"/v2?key={SECRETS[2]}"})
    replies = [*echoes(gateway), moved, httpx.Response(404), httpx.Response(200, json={KEY: 1})]
    gateway.says(*replies)
    for _ in replies:
        error = failure(laden(gateway, "openai"))
        assert TELLTALES[0] not in repr(error) + "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "options",
    [
        {"api_key": f"{KEY}\nmore"},
        {"api_key": f"“{KEY}”"},
        {"api_key": KEY.encode()},
        {"headers": {"x-token": f"{KEY}\r\nx: y"}},
        {"base_url": f"htp://me:{KEY}@local.test"},
        {"base_url": f"http://me:{KEY}@local.test"},
    ],
)
def test_a_malformed_key_is_refused_without_being_shown(options):
    with pytest.raises(ConfigurationError) as caught:
        http_sent(Provider("m", **options))
    assert TELLTALES[0] not in "".join(traceback.format_exception(caught.value))


@each_dialect
def test_a_key_from_the_environment_never_goes_to_an_address_in_code(monkeypatch, dialect):
    monkeypatch.setenv(f"{VARIABLES[dialect]}_API_KEY", KEY)
    assert KEY in repr(http_sent(Provider("m", dialect=dialect)).headers.raw)
    elsewhere = http_sent(Provider("m", dialect=dialect, base_url="http://local.test"))
    assert KEY not in repr([elsewhere.url, elsewhere.headers.raw])


@each_dialect
def test_a_missing_key_names_its_variable(dialect):
    with pytest.raises(ConfigurationError, match=f"set {VARIABLES[dialect]}_API_KEY or pass"):
        Provider("m", dialect=dialect).check()
