"""Runs the Python on each page of the manual, top to bottom, as one module.

The module starts with given/every_page.py, and then given/PAGE.py if there is one. That file may
define `before_block(source)`, to set the scene for a block, and `check()`, which runs at the end.
"""

import builtins
import socket
import sys
from symtable import symtable
from types import ModuleType

import httpx
import pytest
from flask import Flask

from flask_solidloop import Loop
from flask_solidloop.testing import Script, run_jobs
from tests.docs.pages import PAGES, ROOT, blocks

GIVEN = ROOT / "tests/docs/given"

# These pages are whole projects. Other tests follow them, outside the checkout.
FOLLOWED = ("README", "tutorial", "testing", "payables")
SNIPPETS = [page for page in PAGES if page.stem not in FOLLOWED and blocks(page, "python")]


class AlwaysOk(dict):
    """Takes the place of the app's scripts, and answers for each agent that has none."""

    def get(self, agent):
        return super().get(agent) or httpx.MockTransport(Script("OK.").handle_request)


@pytest.fixture
def module(solidloop_database, monkeypatch):
    for provider in "OPENAI", "ANTHROPIC", "GEMINI":
        monkeypatch.setenv(f"{provider}_API_KEY", "only-for-tests")
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo))
    monkeypatch.setattr(Loop, "wait", after_jobs(Loop.wait))
    monkeypatch.setattr(Loop, "stream", after_jobs(Loop.stream))

    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    module.app = app = Flask(__name__)
    app.config.update(SQLALCHEMY_DATABASE_URI=solidloop_database, SECRET_KEY="only for tests")
    with app.app_context():
        run_file(GIVEN / "every_page.py", module)
        runtime = app.extensions["solidloop"]
        runtime.transports = AlwaysOk()
        yield module
    runtime.engine.dispose()


@pytest.mark.parametrize("page", SNIPPETS, ids=lambda page: page.stem)
def test_the_examples_run(page, module):
    if (own := GIVEN / f"{page.stem}.py").exists():
        run_file(own, module)
    names, examples = vars(module), blocks(page, "python")
    for block in examples:
        names.get("before_block", len)(block.source)
        exec(block.compile(), names)
    names.get("check", tuple)()

    # A function that no example calls could still name something that does not exist.
    for block in examples:
        used = globals_used(symtable(block.source, page.name, "exec"))
        missing = used - names.keys() - vars(builtins).keys()
        assert not missing, f"{page.name}:{block.line} needs {missing}. Define them in {own}."


def run_file(path, module):
    exec(compile(path.read_text(), str(path), "exec"), vars(module))


def globals_used(scope):
    read = [each for each in scope.get_symbols() if each.is_global() and not each.is_assigned()]
    return {each.get_name() for each in read}.union(*map(globals_used, scope.get_children()))


def after_jobs(method):
    """With no worker in the background, each example finds the loop as the last one left it."""

    def call(*args, **options):
        run_jobs()
        return method(*args, **options)

    return call


def loopback_only(resolve):
    def guarded(host, *args, **options):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(f"An example may not reach {host}.")
        return resolve(host, *args, **options)

    return guarded
