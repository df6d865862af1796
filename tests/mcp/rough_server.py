"""A legacy stdio server with bad manners. Its argument is what it does about the probe."""

import json
import os
import signal
import subprocess
import sys


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    if name == "crash":
        sys.exit(
            f"Cannot log in with {os.environ.get('API_TOKEN')} {os.environ.get('X')} {sys.argv}"
        )
    if name == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        grandchild = subprocess.Popen(["sleep", "600"])
        with open(arguments["pids"], "w") as pids:
            print(os.getpid(), grandchild.pid, file=pids)
        signal.pause()
    sys.stderr.write("chatter\n" * 50_000)
    send(id=0, method="ping")
    pong = json.loads(sys.stdin.readline())
    return {"pong": pong["result"], "env": dict(os.environ), "cwd": os.getcwd(), **arguments}


print("Welcome!", flush=True)
for message in map(json.loads, sys.stdin):
    match message["method"], sys.argv[1]:
        case "server/discover", "exit":
            sys.exit(1)
        case "server/discover", "refuse":
            send(id=message["id"], error={"code": -32601, "message": "No such method"})
        case "initialize", _:
            send(id=message["id"], result={"protocolVersion": "2024-11-05"})
        case "tools/call", _:
            params = message["params"]
            send(id=message["id"], result=call(params["name"], params["arguments"]))
