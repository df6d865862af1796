"""Streams what the rules decide as chat completion chunks, a word at a time."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from flask import Flask, Response, request

from demo_app.stand_in.rules import Calls, decide


def create_stand_in(seconds_per_word: float = 0.03) -> Flask:
    app = Flask(__name__)

    @app.post("/v1/chat/completions")
    def complete() -> Response:
        body = request.get_json()
        tools = {tool["function"]["name"] for tool in body.get("tools", [])}
        reply = decide(body["messages"], tools)
        chunks = words(reply, seconds_per_word) if isinstance(reply, str) else calls(reply)
        return Response(chunks, mimetype="text/event-stream")

    return app


def words(text: str, pause: float) -> Iterator[str]:
    for word in re.findall(r"\S+\s*", text):
        time.sleep(pause)
        yield chunk({"content": word})
    yield chunk({}, finish="stop")
    yield "data: [DONE]\n\n"


def calls(wanted: Calls) -> Iterator[str]:
    for index, (name, arguments) in enumerate(wanted):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": index, "id": f"call_{index}", "type": "function", "function": function}
        yield chunk({"tool_calls": [call]})
    yield chunk({}, finish="tool_calls")
    yield "data: [DONE]\n\n"


def chunk(delta: dict[str, Any], finish: str | None = None) -> str:
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return f"data: {json.dumps({'model': 'stand-in', 'choices': [choice]})}\n\n"
