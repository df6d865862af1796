"""A proxy in front of PostgreSQL that can swallow packets, as a NAT does that drops its state."""

import selectors
import socket
import threading
import time
from contextlib import suppress

import sqlalchemy as sa


class Proxy:
    """It connects to the first of `urls` that answers.

    A swallowed connection stays open at both ends. With `server_gives_up`, the server's end is
    closed after that many seconds, as its keepalives would do if they were swallowed too.
    """

    def __init__(self, *urls, server_gives_up=float("inf")):
        self._servers = [sa.make_url(url) for url in urls]
        self._server_gives_up = server_gives_up
        self._listener = socket.create_server(("127.0.0.1", 0))
        direct = self._servers[0].difference_update_query(["host", "port"])
        through = direct.set(host="127.0.0.1", port=self._listener.getsockname()[1])
        self.url = through.render_as_string(hide_password=False)
        self._silences, self._is_swallowing, self._is_closed = 0, False, False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def swallow(self):
        """The open connections fall silent for good, and so do new ones until `let_new_through`."""
        self._is_swallowing = True
        self._silences += 1

    def let_new_through(self):
        self._is_swallowing = False

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        born_in = None if self._is_swallowing else self._silences
        with (
            suppress(OSError),
            client,
            self._connect() as server,
            selectors.DefaultSelector() as ends,
        ):
            ends.register(client, selectors.EVENT_READ, server)
            ends.register(server, selectors.EVENT_READ, client)
            while born_in == self._silences and not self._is_closed:
                for end, _ in ends.select(0.1):
                    if not (data := end.fileobj.recv(65536)):
                        return
                    if born_in == self._silences:
                        end.data.sendall(data)
            since = time.monotonic()
            while not self._is_closed:
                if time.monotonic() - since > self._server_gives_up:
                    server.close()
                time.sleep(0.5)

    def _connect(self):
        for url in self._servers:
            host, port = url.query.get("host", url.host), url.query.get("port", url.port or 5432)
            if not host.startswith("/"):
                return socket.create_connection((host, port))
            server = socket.socket(socket.AF_UNIX)
            if not server.connect_ex(f"{host}/.s.PGSQL.{port}"):
                return server
            server.close()
        raise ConnectionRefusedError
