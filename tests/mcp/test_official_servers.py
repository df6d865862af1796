"""One agent uses other people's servers, while its workers change and the servers restart."""

import sys

import pytest

from flask_solidloop.testing import call
from tests.harness.processes import ROOT, Workers
from tests.mcp.programs import Program

pytestmark = pytest.mark.slow

SDK = [sys.executable, str(ROOT / "tests" / "mcp" / "sdk_server.py")]
# The SDK's server speaks both eras. Only the legacy handshake can carry these.
LEGACY = {"initialize_params": {"capabilities": {}}}


class Journey:
    """A loop that takes each round of calls on the workers that are running by then."""

    def __init__(self, site, model, workers):
        self.site, self.model, self.workers = site, model, workers

    def take(self, servers, program, parallel):
        remote = [name for name in servers if "url" in servers[name]]
        rounds = [
            [call(f"{name}_echo", message=f"{name} {word}") for name in names]
            for word, names in [("first", servers), ("second", servers), ("restarted", remote)]
        ]
        together = [[parallel(name, n) for n in range(4)] for name in remote]
        self.model.says(rounds[0], rounds[1], *together, rounds[2], "Done.")
        servers = {name: options | {"stateless": True} for name, options in servers.items()}
        state = {"model": self.model.url, "servers": servers}
        self.loop = loop = self.site.start(self.site.agent(), state=state)

        first = self.worker()
        assert self.approve() == [(f"Echo: {name} first", first.pid) for name in servers]
        opened = self.session_ids()
        first.terminate()
        first.wait()

        second = self.worker()
        assert self.approve() == [(f"Echo: {name} second", second.pid) for name in servers]

        third = self.worker()
        answers = [self.approve() for _ in remote]
        assert {pid for round_ in answers for _, pid in round_} == {second.pid, third.pid}
        assert self.session_ids() == opened

        program.restart()
        assert [text for text, _ in self.approve()] == [f"Echo: {n} restarted" for n in remote]
        reopened = self.session_ids()
        assert reopened.keys() == opened.keys()
        assert all(reopened[name] != opened[name] for name in opened)
        assert (loop.status, {made.attempts for made in loop.tool_calls}) == ("completed", {1})
        return [[text for text, _ in round_] for round_ in answers]

    def worker(self):
        return self.workers.ready("--threads=2")

    def approve(self):
        """Returns each waiting call's result, and the worker that got it."""
        self.settle()
        calls = self.loop.pending_approvals
        self.site.commit([made.approve() for made in calls])
        self.settle()
        results = [made.result.rpartition(" @") for made in calls]
        return [(text, int(pid)) for text, _, pid in results]

    def settle(self):
        assert self.loop.wait(120).error is None

    def session_ids(self):
        remote = [each for each in self.loop.mcp_sessions if each.transport == "http"]
        return {each.name: each.session_id for each in remote if each.session_id}

    def eras(self):
        return {each.name: (each.transport, each._era) for each in self.loop.mcp_sessions}

    def reply_types(self, name):
        calls = [event for event in self.loop.events if event.url == f"mcp://{name}/echo"]
        return {e.response_headers["content-type"] for e in calls if e.status_code == 200}


@pytest.fixture
def journey(site, model, tmp_path):
    with Workers("tests.mcp.app", site.url, tmp_path) as workers:
        yield Journey(site, model, workers)


def test_the_official_sdks_server(journey):
    with Program(*SDK, "{port}") as sdk:
        servers = {
            "json": {"url": f"{sdk.url}/json/mcp"},
            "sse": {"url": f"{sdk.url}/sse/mcp"},
            "old_json": {"url": f"{sdk.url}/json/mcp", **LEGACY},
            "old_sse": {"url": f"{sdk.url}/sse/mcp", **LEGACY},
            "stdio": {"command": SDK},
            "old_stdio": {"command": SDK, **LEGACY},
        }
        answers = journey.take(servers, sdk, lambda name, n: call(f"{name}_meet", message=str(n)))

    assert answers == [[f"Echo: {n}" for n in range(4)]] * 4
    assert journey.eras() == {
        name: ("stdio" if "stdio" in name else "http", "legacy" if "old" in name else "modern")
        for name in servers
    }
    for name in ["json", "old_json"]:
        assert journey.reply_types(name) == {"application/json"}
    for name in ["sse", "old_sse"]:
        assert journey.reply_types(name) == {"text/event-stream"}


def test_server_everything(journey, node):
    def slow(name, n):
        return call(f"{name}_trigger-long-running-operation", duration=0.4 - n / 10, steps=n + 1)

    command = node("server-everything")
    with Program(*command, "streamableHttp") as everything:
        servers = {"http": {"url": f"{everything.url}/mcp"}, "stdio": {"command": command}}
        [answers] = journey.take(servers, everything, slow)

    assert [text.rpartition("Steps: ")[2] for text in answers] == ["1.", "2.", "3.", "4."]
    assert journey.eras() == {"http": ("http", "legacy"), "stdio": ("stdio", "legacy")}
