import shutil
import subprocess
from pathlib import Path

import pytest

from flask_solidloop.mcp.child_pool import children
from tests.mcp.host import Host, listening
from tests.mcp.peer import Peer

NODE_FOLDER = Path(__file__).parent / "node"


@pytest.fixture
def host(solidloop_database):
    with Host(solidloop_database) as host:
        yield host


@pytest.fixture(scope="session")
def node():
    """Returns the command that runs one of the packages in node/package.json."""
    program = shutil.which("node", path=NODE_FOLDER / ".runtime" / "bin") or shutil.which("node")
    packages = NODE_FOLDER / "node_modules" / "@modelcontextprotocol"
    if not program or not packages.is_dir():
        pytest.skip("needs the Node programs: run tests/mcp/node/install")
    version = subprocess.check_output([program, "--version"], text=True)
    if int(version[1:].partition(".")[0]) < 22:
        pytest.skip("needs Node 22: run tests/mcp/node/install")
    preload = str(NODE_FOLDER / "loopback.cjs")
    return lambda package: [program, "-r", preload, str(packages / package / "dist" / "index.js")]


@pytest.fixture
def peer():
    peer = Peer()
    with listening(peer.app) as address:
        peer.url = f"{address}/mcp/"
        yield peer


@pytest.fixture(autouse=True)
def _end_stdio_servers():
    yield
    children.end_all()
