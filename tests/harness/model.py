"""A model on a real socket, in the `openai` dialect, whose streams a test can hold up."""

import json
import select
import threading
from collections import deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from flask_solidloop import Call, Provider


class Gate:
    """A part of a reply, or a line in a tool: it waits there until the test opens it."""

    def __init__(self):
        self._reached, self._opened = threading.Event(), threading.Event()
        self.hung_up = threading.Event()

    def open(self):
        self._opened.set()

    def reached(self):
        assert self._reached.wait(30), "nothing reached the gate"

    def wait(self, client=None):
        self._reached.set()
        for _ in range(6000):
            if self._opened.wait(0.01):
                return
            if client and select.select([client], [], [], 0)[0]:
                self.hung_up.set()
                raise ConnectionError


class ModelServer(ThreadingHTTPServer):
    """A reply is text, a `call(...)`, or a list of those, gates and functions to run on the way.

    `replies` are used up in order. After them `rule`, a function of the request's body, answers.
    """

    request_queue_size = 512

    def __init__(self, rule=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.rule = deque(), [], rule
        self.call_numbers = count(1)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def says(self, *replies):
        self.replies.extend(replies)

    def provider(self, **options):
        return Provider("test", base_url=self.url, **options)

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(body)
        reply = server.replies.popleft() if server.replies else server.rule(body)
        self.has_started, calls = False, count()
        for part in reply if isinstance(reply, list) else [reply]:
            if isinstance(part, Gate):
                part.wait(self.connection)
            elif isinstance(part, Call):
                function = {"name": part.name, "arguments": part.arguments}
                call = {"index": next(calls), "id": f"call_{next(server.call_numbers)}"}
                self.delta({"tool_calls": [call | {"type": "function", "function": function}]})
            elif callable(part):
                part()
            else:
                self.delta(part if isinstance(part, dict) else {"content": part})
        self.delta({}, finish_reason="tool_calls" if next(calls) else "stop")
        self.event(
            json.dumps({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5}})
        )
        self.event("[DONE]")

    def delta(self, delta, **more):
        self.event(json.dumps({"model": "test", "choices": [{"index": 0, "delta": delta, **more}]}))

    def event(self, data):
        if not self.has_started:
            self.has_started = True
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
        self.wfile.write(f"data: {data}\n\n".encode())

    def log_message(self, *_):
        pass
