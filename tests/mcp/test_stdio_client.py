import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from flask_solidloop import CallContext, ConfigurationError, McpInterrupted, StdioServer
from flask_solidloop.mcp import child, stdio
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.servers import as_server
from tests.harness.waiting import until

SERVER = Path(__file__).with_name("rough_server.py")


def run(name, arguments, probe="refuse", ctx=None, flags=(), **options):
    server = StdioServer("rough", [sys.executable, SERVER, probe, *flags], **options)
    return Client(as_server(server), ctx or CallContext(), [].append).call_tool(
        OfferedTool(name, name), arguments
    )


@pytest.mark.parametrize("probe", ["refuse", "exit", "ignore"])
def test_a_call_gets_past_a_banner_chatter_and_any_answer_to_the_probe(probe, monkeypatch):
    monkeypatch.setattr(stdio, "_PROBE_SECONDS", 0.3)
    result = run("echo", {"large": "x" * 500_000}, probe)
    assert (result["pong"], len(result["large"])) == ({}, 500_000)


def test_the_child_gets_its_own_environment_and_none_of_our_secrets(monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    result = run("echo", {}, env={"MODE": "test"}, cwd=tmp_path)
    assert "OPENAI_API_KEY" not in result["env"]
    assert (result["env"]["MODE"], Path(result["cwd"])) == ("test", tmp_path.resolve())


def test_a_crash_is_an_interruption_with_its_last_words():
    with pytest.raises(McpInterrupted, match=r"Cannot log in with \[redacted\]"):
        run("crash", {}, env={"API_TOKEN": "its-own-secret"})


def test_its_last_words_hold_no_variable_and_no_flagged_value():
    flags = "--api-key", "first-secret", "--token=second-secret", "--root", "/srv/invoices"
    with pytest.raises(McpInterrupted, match="/srv/invoices") as raised:
        run("crash", {}, flags=flags, env={"X": "third-secret"})
    assert "-secret" not in str(raised.value)


def test_a_cancelled_call_ends_the_whole_process_group(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_SECONDS_TO_EXIT", 0.1)
    pids = tmp_path / "pids"
    pids.touch()

    class Impatient(CallContext):
        cancelled = property(lambda self: bool(pids.read_text()))

    def is_alive(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    with pytest.raises(McpInterrupted, match="cancelled"):
        run("hang", {"pids": str(pids)}, ctx=Impatient())
    until(lambda: not any(map(is_alive, pids.read_text().split())))


def test_a_missing_program_says_what_to_do(tmp_path):
    server = StdioServer("gone", f"{tmp_path}/missing --stdio")
    with pytest.raises(ConfigurationError, match="Install it on every worker"):
        Client(as_server(server), CallContext(), [].append).connect()
