"""The official Python client, against a toolset under gunicorn with two processes."""

import asyncio
import os
import signal
import sys

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from flask_solidloop import McpInboundSession
from tests.mcp.host import SECRET
from tests.mcp.programs import Program

pytestmark = pytest.mark.parametrize(
    ("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")]
)


async def use(url, mode, version):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {SECRET}"}, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        assert (client.protocol_version, client.server_info.version) == (version, "1.2.3")
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.annotations.read_only_hint) == ("find", True)
        prompt = await client.get_prompt("apologise", {"number": "7"})
        assert prompt.messages[0].content.text == "Apologise for order 7."
        assert (await client.read_resource("shop://policy")).contents[0].text == "Thirty days."
        assert (await client.call_tool("find", {"number": "seven"})).is_error

        first = (await client.call_tool("find", {"number": 7})).structured_content
        assert (first["number"], first["principal"]) == (7, "bearer_token")
        # With that process held still, the other one has to know the session.
        os.kill(first["process"], signal.SIGSTOP)
        try:
            results = await asyncio.gather(
                *(client.call_tool("find", {"number": number}) for number in range(4))
            )
        finally:
            os.kill(first["process"], signal.SIGCONT)
        assert [result.structured_content["number"] for result in results] == [0, 1, 2, 3]
        assert first["process"] not in {result.structured_content["process"] for result in results}


def test_it_lists_and_calls(host, solidloop_database, mode, version):
    options = ["--workers=2", "--preload", "--no-control-socket", "--bind=127.0.0.1:{port}"]
    command = [sys.executable, "-m", "gunicorn", *options, "tests.mcp.app:app"]
    with Program(*command, FLASK_SQLALCHEMY_DATABASE_URI=solidloop_database) as gunicorn:
        asyncio.run(use(f"{gunicorn.url}/mcp/shop", mode, version))
    ended = [session.ended_at is not None for session in host.all(McpInboundSession)]
    assert ended == [mode == "legacy"]
