"""The CPU time of one served `tools/call`, beside the official SDK's server.

    python -m tests.benchmarks.served

Ours checks a bearer token and commits a wire log, and PostgreSQL's time is counted with gunicorn's.
The SDK's, under uvicorn, does neither. Both run the same plain function and answer in JSON.
"""

import statistics
import sys

import httpx
import psutil
import psycopg
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import SolidLoop, Toolset, bearer_token
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres
from tests.benchmarks.usage import cpu_seconds
from tests.mcp.programs import Program

CALLS, ROUNDS = 2000, 3
SECRET = "only-for-this-benchmark"
MODERN, LEGACY = "2026-07-28", "2025-11-25"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def ours():
    app = Flask(__name__)
    app.config.from_prefixed_env()
    SQLAlchemy(app)
    SolidLoop(app)
    tools = Toolset("bench")
    tools.tool(add)
    app.register_blueprint(tools.blueprint(auth=bearer_token(SECRET)), url_prefix="/mcp")
    return app


def official():
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("bench", log_level="WARNING")
    server.tool()(add)
    return server.streamable_http_app(json_response=True)


def caller(client, version):
    client.headers = {
        "Accept": "application/json, text/event-stream",
        "Authorization": f"Bearer {SECRET}",
        "Mcp-Protocol-Version": version,
    }

    def post(method, params, **more):
        message = {"jsonrpc": "2.0", "method": method, "params": params, **more}
        return client.post("/mcp", json=message).raise_for_status()

    about = {"protocolVersion": version, "clientInfo": {"name": "bench", "version": "1"}}
    params = {"name": "add", "arguments": {"a": 1, "b": 2}}
    if version == MODERN:
        client.headers.update({"Mcp-Method": "tools/call", "Mcp-Name": "add"})
        meta = about | {"clientCapabilities": {}}
        params["_meta"] = {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}
    else:
        opened = post("initialize", about | {"capabilities": {}}, id=0)
        client.headers["Mcp-Session-Id"] = opened.headers["Mcp-Session-Id"]
        post("notifications/initialized", {})
    return lambda number: post("tools/call", params, id=number).json()["result"]["content"]


def cpu_ms_per_call(server, version, *also):
    counted = psutil.Process(server.process.pid), *also
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        call = caller(client, version)
        for number in range(-100, CALLS):
            if number == 0:
                before = cpu_seconds(*counted)
            assert call(number)[0]["text"] == "3"
        return (cpu_seconds(*counted) - before) * 1000 / CALLS


def main():
    module = "tests.benchmarks.served"
    gunicorn = "gunicorn", "--bind=127.0.0.1:{port}", "--threads=2", f"{module}:ours()"
    uvicorn = "uvicorn", "--port={port}", "--factory", f"{module}:official"
    with (
        LocalPostgres() as postgres,
        psycopg.connect(postgres.url.replace("+psycopg", "")) as db,
        Program(
            *(sys.executable, "-m", *gunicorn, "--log-level=warning"),
            FLASK_SQLALCHEMY_DATABASE_URI=postgres.url,
        ) as served,
        Program(sys.executable, "-m", *uvicorn, "--log-level=warning") as sdk,
    ):
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        postmaster = psutil.Process(db.info.backend_pid).parent()
        for version in MODERN, LEGACY:
            rounds = [
                (cpu_ms_per_call(served, version, postmaster), cpu_ms_per_call(sdk, version))
                for _ in range(ROUNDS)
            ]
            mine, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{version}: ours {mine:.2f} ms, the SDK {theirs:.2f} ms, {mine / theirs:.2f}x")


if __name__ == "__main__":
    main()
