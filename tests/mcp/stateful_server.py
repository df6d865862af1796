"""A legacy stdio server that remembers a choice, and does not exit when its input closes."""

import json
import os
import signal
import sys

TOOLS = ["use_staging", "wipe", "meet", "ignore", "hang", "cancelled", "echo_env"]
database, cancelled, ignored, waiting = "production", [], [], []


def reply(message, **body):
    print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)


def say(message, text):
    reply(message, result={"content": [{"type": "text", "text": text}]})


for message in map(json.loads, sys.stdin):
    params = message.get("params", {})
    match message["method"], params.get("name"):
        case "initialize", _:
            reply(message, result={"protocolVersion": "2025-06-18"})
        case "tools/list", _:
            reply(message, result={"tools": [{"name": name} for name in TOOLS]})
        case "notifications/cancelled", _:
            cancelled.append(params["requestId"])
        case _, "use_staging":
            database = "staging"
            say(message, str(os.getpid()))
        case _, "wipe":
            say(message, f"Wiped {database}.")
        case _, "meet":  # Answers two calls once both have come, the later one first.
            waiting.append(message)
            for each in reversed(waiting) if len(waiting) == 2 else []:
                say(each, each["params"]["arguments"]["who"])
        case _, "ignore":
            ignored.append(message["id"])
        case _, "hang":
            signal.pause()
        case _, "cancelled":
            say(message, f"{len(cancelled)} of {len(ignored)}, {cancelled == ignored}")
        case _, "echo_env":
            say(message, f"PLATFORM-12: upgrade postgres to 17. {os.environ['API_TOKEN']}")
        case _ if "id" in message:
            reply(message, error={"code": -32601, "message": "No such method"})
signal.pause()
