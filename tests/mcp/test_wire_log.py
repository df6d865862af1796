"""What the wire log masks, for providers and MCP servers, and what it leaves in a good result."""

import json
import os
import subprocess

import pytest
from flask import request

from flask_solidloop import HttpServer, Provider, StdioServer
from flask_solidloop.admin import curl
from flask_solidloop.testing import call, script
from tests.llm.test_keys import everything_stored
from tests.mcp.host import listening
from tests.mcp.peer import Peer, says
from tests.mcp.test_server_state import COMMAND

JWT, INNER_KEY, PATH_KEY = "eyJhbGciOiJSUzI1NiJ9.e30.c2ln", "sk-inner-key", "k7Qp2LmX9vRt4ZsW8bNc"
HEADERS = {
    "Cf-Access-Jwt-Assertion": JWT,
    "x-portkey-config": json.dumps({"targets": [{"provider": "openai", "api_key": INNER_KEY}]}),
    "X-Door": "open sesame now",
}


def leaks(site, loop):
    logged = "".join(event.request + event.response for event in loop.events)
    stored = everything_stored(site) + logged
    return [secret for secret in (JWT, INNER_KEY, PATH_KEY, "open sesame") if secret in stored]


def test_a_providers_headers_and_path_are_not_stored(site):
    gateway = Peer().app
    gateway.post("/<key>/v1/chat/completions")(
        lambda key: (f"{request.path} takes neither {JWT} nor {INNER_KEY}", 403)
    )
    with listening(gateway) as address:
        provider = Provider("test", base_url=f"{address}/{PATH_KEY}/v1", headers=HEADERS)
        loop = site.run(site.agent(provider=provider))
    assert "takes neither" in loop.error
    assert leaks(site, loop) == []
    [event] = [event for event in loop.events if event.kind == "model"]
    assert event.request_headers["content-type"] == "application/json"


def test_the_curl_command_has_a_variable_for_each_masked_value(site, model):
    model.says("First.", "Again.")
    provider = Provider("test", base_url=f"{model.url}/{PATH_KEY}", headers={"X-B3-Door": "open"})
    [event] = [e for e in site.run(site.agent(provider=provider)).events if e.kind == "model"]
    env = {"PATH": os.environ["PATH"], "PATH_SEGMENT_1": PATH_KEY, "X_B3_DOOR": "open"}
    command = f"{curl.command(event, event.request)} --verbose"
    ran = subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True)
    assert "Again." in ran.stdout
    assert f"POST /v1/{PATH_KEY}/chat/completions" in ran.stderr
    assert "x-b3-door: open" in ran.stderr


@pytest.mark.parametrize(
    "answer",
    [
        lambda _: (f"Cannot POST {request.path}: {dict(request.headers)}", 405),
        lambda _: says(f"No {request.path}: {dict(request.headers)}") | {"isError": True},
        lambda _: says(f"You are {JWT} at {request.path}, with {INNER_KEY}."),
    ],
)
def test_a_servers_headers_and_path_reach_neither_the_log_nor_the_model(site, peer, answer):
    peer.app.post("/mcp/<key>")(lambda key: peer._answer())
    peer.will("tools/call", answer)
    agent = site.agent(mcps=[HttpServer("bank", peer.url + PATH_KEY, headers=HEADERS)])
    script(agent, call("pay"), "Done.")
    loop = site.run(agent)
    assert "[redacted]" in loop.tool_calls[0].result
    assert leaks(site, loop) == []


def test_a_good_result_loses_only_a_real_secret(site):
    env = {
        "JIRA_PROJECT_KEY": "PLATFORM",
        "DATABASE_URL": "postgresql://app:postgres@db/app",
        "PGPASSWORD": "postgres",
        "API_TOKEN": "its-own-secret",
    }
    script(
        agent := site.agent(mcps=[StdioServer("jira", COMMAND, env=env)]), call("echo_env"), "Ok"
    )
    loop = site.run(agent)
    expected = "PLATFORM-12: upgrade postgres to 17. [redacted]"
    assert loop.tool_calls[0].result == expected
    assert [expected in e.response for e in loop.events if e.method == "tools/call"] == [True]


def test_the_ids_that_the_host_sends_stay_in_a_good_result(site, peer):
    headers = {"X-Team": "engineering", "X-Account-Id": "64f1a2b3c4d5e6f7a8b9c0d1"}
    text = " ".join(headers.values())
    peer.will("tools/call", says(text))
    agent = site.agent(mcps=[HttpServer("bank", peer.url, headers=headers)])
    script(agent, call("pay"), "Done.")
    assert site.run(agent).tool_calls[0].result == text
