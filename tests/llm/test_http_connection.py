"""The connection itself: TLS, proxies, and cutting it from another thread."""

import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
import trustme

from flask_solidloop import Fault, ModelRequest, Provider, ProviderError
from flask_solidloop.llm import http_connection
from flask_solidloop.llm.exchange import Exchange
from tests.harness.waiting import until
from tests.llm.asking import ask, delta, failure, frames, user
from tests.llm.gateway import SILENCE, Gateway


def secured_by(authority):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    return Gateway(tls)


@pytest.fixture
def secure(monkeypatch):
    authority = trustme.CA()
    with authority.cert_pem.tempfile() as path, secured_by(authority) as server:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        http_connection._trust.cache_clear()
        yield server
    http_connection._trust.cache_clear()


def aborted(provider, once, on_text=None):
    """The error of an exchange that is aborted once the condition holds."""
    exchange = Exchange(provider, ModelRequest(messages=[user()]))

    def run():
        with closing(exchange):
            exchange.open()
            exchange.read(on_text)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(run)
        until(once)
        exchange.abort()
        error = running.exception(8)
    assert isinstance(error, ProviderError)
    return str(error)


def test_a_secure_connection_is_used_again(secure):
    secure.says("One.", "Two.")
    assert [ask(secure.provider()).content for _ in range(2)] == ["One.", "Two."]
    assert len(set(secure.ports)) == 1


def test_a_certificate_that_is_not_trusted_gets_no_request_and_no_retry():
    with secured_by(trustme.CA()) as stranger:
        error = failure(stranger.provider(api_key="not-for-strangers"))
    assert (error.fault, stranger.requests) == (Fault.PERMANENT, [])
    assert "certificate verify failed" in str(error)


@pytest.mark.parametrize("kind", ["gateway", "secure"])
def test_an_abort_wakes_a_request_that_waits_for_its_headers(request, kind):
    server = request.getfixturevalue(kind)
    server.says("One.", SILENCE, "Three.")
    ask(server.provider())
    assert "aborted" in aborted(server.provider(), lambda: len(server.requests) == 2)
    assert ask(server.provider()).content == "Three."


@pytest.mark.parametrize("kind", ["gateway", "secure"])
def test_an_abort_wakes_a_stream_that_has_stalled(request, kind):
    server, heard = request.getfixturevalue(kind), threading.Event()
    server.says(httpx.Response(200, content=iter([frames(delta(content="Par")), SILENCE])))
    assert "aborted" in aborted(server.provider(), heard.is_set, lambda *_: heard.set())


def test_an_abort_wakes_a_handshake():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        provider = Provider("m", base_url=f"https://127.0.0.1:{mute.getsockname()[1]}")
        accepted = []

        def has_said_hello():
            accepted.append(mute.accept()[0])
            return accepted[0].recv(1)

        assert "aborted" in aborted(provider, has_said_hello)
        accepted[0].close()


def test_a_stream_that_is_held_open_after_its_end_does_not_hold_the_turn(gateway):
    whole = frames(delta("stop", content="Hi."), "data: [DONE]\n\n")
    gateway.says(httpx.Response(200, content=iter([whole, SILENCE])), "Again.")
    assert [ask(gateway.provider()).content for _ in range(2)] == ["Hi.", "Again."]


def test_the_environments_proxy_is_used(gateway, monkeypatch):
    monkeypatch.setenv("http_proxy", gateway.url)
    monkeypatch.setenv("no_proxy", "")
    gateway.says("Hi.")
    with Gateway() as behind:
        assert ask(behind.provider()).content == "Hi."
    assert gateway.requests[0].url == f"{behind.url}/v1/chat/completions"
