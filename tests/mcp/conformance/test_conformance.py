"""The protocol's official suite. It also fails when an expected failure starts to pass."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mcp.conformance.client import scenario_runner
from tests.mcp.conformance.server import toolset
from tests.mcp.host import listening

HERE = Path(__file__).parent

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("revision", ["2025-11-25", "2026-07-28"])]


def scenarios(path, role):
    """The names in one list of a YAML file. An entry for a single check fails its scenario."""
    section = re.search(rf"^{role}:.*\n((?: .*\n)*)", path.read_text(), re.MULTILINE)[1]
    return set(re.findall(r"^  - ([^:\s]+)", section, re.MULTILINE))


def run_suite(node, revision, folder, *arguments):
    expected = HERE / "expected_failures.yml"
    options = ["--requirements", revision, "--expected-failures", expected, "--timeout", "120000"]
    suite = subprocess.run([*node("conformance"), *arguments, *options], cwd=folder)
    assert suite.returncode == 0


def test_as_a_server(node, revision, host, tmp_path):
    host.app.secret_key = "only for tests"
    host.mount(toolset, auth=lambda token, request: "the suite, which sends no token")
    run_suite(node, revision, tmp_path, "server", "--url", f"{host.listen()}/mcp")


def test_as_a_client(node, revision, site, tmp_path):
    with listening(scenario_runner(site)) as runner:
        command = shlex.join([sys.executable, "-IS", str(HERE / "relay.py"), runner])
        run_suite(node, revision, tmp_path, "client", "--command", command)


@pytest.mark.parametrize("role", ["server", "client"])
def test_the_manual_gives_the_score(node, revision, role):
    suite = Path(node("conformance")[-1]).parents[1]
    required = scenarios(suite / "requirements" / f"{revision}.yaml", role)
    passed = required - scenarios(HERE / "expected_failures.yml", role)
    row = f"| {role} | {revision} | {len(passed)} | {len(required)} |"
    assert row in (HERE.parents[2] / "docs" / "mcp.md").read_text()
