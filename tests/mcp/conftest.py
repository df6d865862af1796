import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.mcp.host import Host

NODE_FOLDER = Path(__file__).parent / "node"


@pytest.fixture
def host(solidloop_database):
    with Host(solidloop_database) as host:
        yield host


@pytest.fixture(scope="session")
def node():
    """Returns the command that runs one of the packages in node/package.json."""
    program = os.environ.get("SOLIDLOOP_NODE") or shutil.which("node")
    packages = NODE_FOLDER / "node_modules" / "@modelcontextprotocol"
    if not program or not packages.is_dir():
        pytest.skip("needs Node 22, and `npm install --prefix tests/mcp/node`")
    version = subprocess.check_output([program, "--version"], text=True)
    if int(version[1:].partition(".")[0]) < 22:
        pytest.skip("needs Node 22: put it on the PATH, or name it in SOLIDLOOP_NODE")
    preload = str(NODE_FOLDER / "loopback.cjs")
    return lambda package: [program, "-r", preload, str(packages / package / "dist" / "index.js")]
