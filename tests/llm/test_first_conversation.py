"""The README's agent and the demo's, as they are written, each through a call of a tool."""

import os

import flask_migrate
import pytest

from demo_app import agents, create_app
from demo_app.extensions import db
from demo_app.models import Customer
from demo_app.seed import seed
from flask_solidloop import Loop
from flask_solidloop.testing import run_jobs
from tests.docs.pages import blocks

LLAMA_URL = os.environ.get("SOLIDLOOP_LLAMA_URL")
QUESTION = "Find order number 1001."

needs_llama = pytest.mark.skipif(not LLAMA_URL, reason="set SOLIDLOOP_LLAMA_URL")


@pytest.fixture(
    autouse=True, params=["openai", pytest.param("llama", marks=[pytest.mark.opt_in, needs_llama])]
)
def _server(request, openai, monkeypatch):
    monkeypatch.delenv("DEMO_MODEL", raising=False)
    if request.param == "llama":
        monkeypatch.setenv("OPENAI_BASE_URL", LLAMA_URL)


def assert_answered_from_a_call(loop):
    print(*[(m.role, m.text) for m in loop.messages], sep="\n")
    assert (loop.status, loop.error) == ("completed", None)
    made = loop.tool_calls[0]
    assert (made.name, made.arguments, made.is_error) == ("find_order", {"number": 1001}, False)
    assert "1001" in loop.output


def test_the_readmes_agent(solidloop_database, monkeypatch):
    monkeypatch.setenv("FLASK_SQLALCHEMY_DATABASE_URI", solidloop_database)
    names = {"__name__": __name__}
    exec(blocks("README.md", "python")[0].compile(), names)
    app, database = names["app"], names["db"]
    loop_id = app.test_client().post("/tickets", data={"question": QUESTION}).json["loop"]
    with app.app_context():
        run_jobs()
        assert_answered_from_a_call(database.session.get(Loop, loop_id))
        database.session.remove()
        database.engine.dispose()


def test_the_demos_agent(solidloop_database):
    config = {"SECRET_KEY": "only for tests", "MCP_TOKEN": "staff"}
    with create_app(SQLALCHEMY_DATABASE_URI=solidloop_database, **config).app_context():
        flask_migrate.upgrade()
        seed()
        loop = agents.Support.start(QUESTION, subject=db.session.get(Customer, 1))
        db.session.commit()
        run_jobs()
        assert_answered_from_a_call(loop)
        db.session.remove()
        db.engine.dispose()
