"""Ordinary trouble from gateways and local servers, on real sockets."""

import json
import socket

import httpx
import pytest

from flask_solidloop import Provider, Reply
from flask_solidloop.testing import call, run_jobs
from tests.llm.asking import (
    ask,
    delta,
    each_dialect,
    frames,
    refusal,
    through_retries,
)
from tests.llm.gateway import HANG_UP, SILENCE

PAGE = """<html><head><title>502</title><style>h1 {color: red}</style></head>
<body><h1>Bad Gateway</h1><hr>nginx &amp; co</body></html>"""


def test_an_address_where_nothing_listens_is_named(site):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        agent = site.agent(provider=Provider("m", base_url=url), max_retries=1)
        loop = through_retries(site, site.run(agent))

    assert (loop.status, loop.reason) == ("failed", "retries_exhausted")
    assert f"Cannot connect to {url}/v1/chat/completions" in loop.error
    assert "Check base_url" in loop.error


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (httpx.Response(404, text="404 page not found"), "the request went to http://127.0.0.1"),
        (httpx.Response(200, html="<h1>Open WebUI</h1>"), "Check base_url. It says: Open WebUI"),
        (httpx.Response(200, json={"status": "up"}), "not in the 'openai' dialect"),
        (httpx.Response(302, headers={"location": "/sign-in"}), "it leads to /sign-in"),
        (httpx.Response(302, headers={"location": "http://[x?code=1"}), "it leads to http://[x)"),
        (httpx.Response(302, headers={"location": "//u:pw@a.test"}), "to //redacted@a.test)"),
        (httpx.Response(403, html="<p>Blocked</p>"), "HTTP 403: Blocked (No key was sent"),
    ],
    ids=[
        "wrong path",
        "web page",
        "other JSON",
        "redirect",
        "bad redirect",
        "login redirect",
        "no key",
    ],
)
def test_a_wrong_address_fails_at_once_and_says_what_to_check(site, gateway, answer, words):
    gateway.says(answer)
    loop = site.run(site.agent(provider=gateway.provider()))
    assert (loop.status, loop.reason, len(gateway.requests)) == ("failed", "provider_error", 1)
    assert words in loop.error


def test_an_address_without_its_scheme_is_a_configuration_error(site, gateway):
    address = gateway.url.removeprefix("http://")
    loop = site.run(site.agent(provider=gateway.provider(base_url=address)))
    assert (loop.reason, gateway.requests) == ("configuration", [])
    assert "starts with http://" in loop.error


@each_dialect
def test_a_wrong_key_fails_the_loop_and_the_right_one_resumes_it(site, gateway, dialect):
    keys = iter(["the-wrong-key", "the-right-key\n"])
    gateway.says(refusal("Invalid API key", 401), "Hi.")
    loop = site.run(site.agent(provider=gateway.provider(dialect, api_key=lambda: next(keys))))
    assert (loop.status, loop.error) == ("failed", "HTTP 401: Invalid API key (Check the key.)")

    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Hi."
    assert any(v.endswith("the-right-key") for v in gateway.requests[1].headers.values())


def test_each_passing_trouble_is_retried_and_kept_in_its_own_words(site, gateway):
    begun = frames(delta(content="Par"))
    troubles = {
        "HTTP 502: 502 Bad Gateway nginx & co": httpx.Response(502, html=PAGE),
        "HTTP 503: Service Unavailable": httpx.Response(503),
        "HTTP 500: \ufffd\ufffd": httpx.Response(500, content=b"\x00\xff"),
        "HTTP 529: Overloaded": refusal("Overloaded", 529),
        "peer closed connection": httpx.Response(200, content=iter([begun, HANG_UP])),
        "Server disconnected": HANG_UP,
        "cut off": httpx.Response(200, content=begun),
        "cut off before its end": httpx.Response(200),
        "Upstream is busy": httpx.Response(200, json={"error": "Upstream is busy"}),
    }
    gateway.says(*troubles.values(), "Paris.")
    loop = through_retries(site, site.run(site.agent(provider=gateway.provider(), max_retries=9)))

    assert (loop.output, loop.steps) == ("Paris.", 1)
    for words, message in zip(troubles, site.all_messages(loop)[1:-1], strict=True):
        assert words in message.error
    assert PAGE in [event.response for event in loop.events]


def test_a_silent_server_is_given_up_after_the_read_timeout(site, gateway):
    gateway.says(SILENCE)
    loop = site.run(site.agent(provider=gateway.provider(read_timeout=0.05), max_retries=0))
    assert "sent nothing for 0.05 s (read_timeout)" in loop.error


def test_https_to_a_plain_server_fails_at_once(site, gateway):
    provider = gateway.provider(base_url=gateway.url.replace("http", "https"))
    loop = site.run(site.agent(provider=provider))
    assert (loop.status, loop.reason) == ("failed", "provider_error")
    assert "Check base_url" in loop.error


def test_a_connection_is_used_again_and_replaced_at_once_if_it_was_dropped(gateway):
    gateway.says("One.", "Two.", HANG_UP, "Three.")
    assert [ask(gateway.provider()).content for _ in range(3)] == ["One.", "Two.", "Three."]
    first, second, dropped, new = gateway.ports
    assert first == second == dropped != new


def test_a_reply_is_read_by_what_it_is_and_not_by_its_label(gateway):
    whole = json.dumps({"choices": [{"message": {"content": "Hi."}}]})
    events = frames(": keep-alive\n\n", delta("stop", content="Hi.")).replace(b"\n", b"\r\n")
    gateway.says(
        httpx.Response(200, headers={"content-type": "text/event-stream"}, content="\n" + whole),
        httpx.Response(
            200, headers={"content-type": "text/plain"}, content=b"\xef\xbb\xbf" + events
        ),
    )
    assert [ask(gateway.provider()).content for _ in range(2)] == ["Hi.", "Hi."]


@pytest.mark.parametrize(
    ("dialect", "key"),
    [("openai", "stream_options"), ("anthropic", "cache_control"), ("openai_responses", "include")],
)
def test_a_key_of_ours_that_a_server_refuses_is_left_out_from_then_on(site, gateway, dialect, key):
    gateway.says(refusal(f"Unknown parameter: '{key}'"), call("look"), Reply("Done."))
    loop = site.run(site.agent(provider=gateway.provider(dialect)))
    assert loop.output == "Done."
    assert [key in json.loads(r.content) for r in gateway.requests] == [True, False, False]
