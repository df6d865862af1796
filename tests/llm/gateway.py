"""A server on a real socket that answers with any bytes at all."""

import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urljoin

import httpx

from flask_solidloop import Provider
from flask_solidloop.testing import Script

HANG_UP = object()
SILENCE = object()


class Gateway(ThreadingHTTPServer):
    """It takes the replies that `script` does, `HANG_UP` and `SILENCE`."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.replies, self.requests, self.ports = deque(), [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def says(self, *replies):
        self.replies.extend(replies)

    def provider(self, dialect="openai", **options):
        return Provider("m", dialect=dialect, **{"base_url": self.url} | options)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        server = self.server
        content = self.rfile.read(int(self.headers["Content-Length"]))
        url = urljoin(server.url, self.path)
        request = httpx.Request("POST", url, headers=self.headers.items(), content=content)
        server.requests.append(request)
        server.ports.append(self.client_address[1])
        reply = server.replies.popleft()
        if reply is SILENCE:
            self.rfile.read(1)
        if reply in (HANG_UP, SILENCE):
            self.close_connection = True
        else:
            self.answer(Script(reply).handle_request(request))

    def answer(self, response):
        self.send_response(response.status_code)
        for name, value in response.headers.items():
            if name not in ("content-length", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for chunk in response.stream:
            if chunk is SILENCE:
                self.rfile.read(1)
            if chunk in (HANG_UP, SILENCE):
                self.close_connection = True
                return
            if chunk:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass
