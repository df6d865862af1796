"""What llm/httpcore_hooks.py relies on in httpcore, against real sockets."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

from flask_solidloop.llm.httpcore_hooks import watch_sockets, wrapping_reads

AUTHORITY = trustme.CA()


@pytest.fixture(params=["http", "https"])
def exchange(request):
    """A response whose body is still to be sent, the server's socket, and what was watched."""
    ours, theirs = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.configure_trust(ours)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(theirs)

    def answer():
        peer, _ = server.accept()
        if request.param == "https":
            peer = theirs.wrap_socket(peer, server_side=True)
        peer.recv(4096)
        peer.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\n")
        return peer

    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        ThreadPoolExecutor() as threads,
        httpx.HTTPTransport(verify=ours) as transport,
    ):
        answered, watched = threads.submit(answer), []
        url = f"{request.param}://127.0.0.1:{server.getsockname()[1]}"
        sent = httpx.Request("GET", url, extensions={"timeout": {"read": 7}})
        watch_sockets(sent, lambda each: watched.append((each, each.getsockname())))
        response = transport.handle_request(sent)
        with answered.result() as peer:
            yield response, peer, watched


def test_the_socket_is_reported_before_the_handshake_during_it_and_after(exchange):
    _, peer, watched = exchange
    is_tls = isinstance(peer, ssl.SSLSocket)
    assert [address for _, address in watched] == [peer.getpeername()] * (3 if is_tls else 1)
    assert [each.fileno() >= 0 for each, _ in watched] == ([False, False] * is_tls) + [True]


def test_the_body_is_read_through_the_wrapper_which_is_then_removed(exchange):
    (response, peer, _), timeouts = exchange, []

    def wrap(read):
        return lambda max_bytes, timeout: timeouts.append(timeout) or read(max_bytes, 5).upper()

    chunks = response.iter_raw()
    with wrapping_reads(response, wrap):
        peer.sendall(b"ab")
        assert next(chunks) == b"AB"
    peer.sendall(b"cd")
    assert (list(chunks), timeouts) == ([b"cd"], [7])
