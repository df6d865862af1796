"""Somebody else's server, on a socket, that a test can have misbehave."""

import json
import socket
from collections import defaultdict, deque
from itertools import count

from flask import Flask, Response, request

from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.headers import SESSION


class Peer:
    """`next[method]` holds answers that go before the usual ones.

    An answer is a result, a `(body, status)`, or a function of the message that returns either.
    """

    def __init__(self):
        self.app = Flask(__name__)
        self.app.route("/mcp/", methods=["GET", "POST"])(self._answer)
        self.is_modern = False
        self.tools = [tool("pay"), tool("look", annotations={"readOnlyHint": True})]
        self.next = defaultdict(deque)
        self.sessions, self._numbers = set(), count(1)
        self.heard, self.headers, self.bodies = [], [], []

    def will(self, method, *answers):
        self.next[method].extend(answers)

    def got(self, method):
        return [message for message in self.heard if message.get("method") == method]

    def _answer(self):
        message = request.json if request.method == "POST" else {"method": "GET"}
        self.heard.append(message)
        self.bodies.append(request.data)
        self.headers.append({name.lower(): value for name, value in request.headers})
        queued = self.next[message.get("method")]
        answer = queued.popleft() if queued else self._usual
        answer = answer(message) if callable(answer) else answer
        return protocol.success(message, answer) if isinstance(answer, dict) else answer

    def _usual(self, message):
        method, session = message.get("method"), request.headers.get(SESSION)
        if self.is_modern and method == "server/discover":
            return {"supportedVersions": [protocol.MODERN_VERSION], "capabilities": {"tools": {}}}
        if method == "initialize":
            self.sessions.add(session := f"s{next(self._numbers)}")
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
            return protocol.success(message, result), {SESSION: session}
        if not self.is_modern and session not in self.sessions:
            return protocol.failure(None, -32000, "No such session"), 404 if session else 400
        if method is None or "id" not in message:
            return "", 202
        return {"tools": self.tools} if method == "tools/list" else says(f"Done in {session}.")


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def says(text):
    return {"content": [{"type": "text", "text": text}]}


def stream(*parts):
    """A part is the stream's own text, or a message to send as an event."""
    events = [p if isinstance(p, str) else f"data: {json.dumps(p)}\n\n" for p in parts]
    return Response(iter(events), content_type="text/event-stream")


def hang_up(message):
    request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return "", 200


def stay_silent(message):
    request.environ["werkzeug.socket"].recv(1)  # until the client gives up
    return "", 200
