"""The fixtures as a user's own pytest run meets them. docs/testing.md shows the happy paths."""

import shlex
import sys

from tests.install.terminal import Terminal

USERS_TESTS = """
import pytest
from flask import Flask, g, request
from flask_sqlalchemy import SQLAlchemy
from flask_solidloop import Agent, Loop, Provider, SolidLoop

db, solidloop = SQLAlchemy(), SolidLoop()

@solidloop.agent
class Support(Agent):
    provider = Provider("test", base_url="http://model.test/v1")

@pytest.fixture
def app(solidloop_database):
    app = Flask(__name__)
    app.config["SQLALCHEMY_DATABASE_URI"] = solidloop_database
    db.init_app(app)
    solidloop.init_app(app)
    return app

def test_unscripted(run_jobs):
    Support.start("Hello")
    db.session.commit()
    run_jobs()

def test_unused(script):
    script(Support, "Never said.")

def test_uncommitted(run_jobs):
    Support.start("Hello")
    run_jobs()

def test_no_login_carries_over(app, script):
    # Flask-Login keeps the user in `g` in the same way.
    app.get("/me")(lambda: g.setdefault("user", request.args.get("login", "nobody")))
    assert app.test_client().get("/me?login=ann").text == "ann"
    assert app.test_client().get("/me").text == "nobody"

def test_untouched_by_the_others(script, run_jobs):
    script(Support, "Hello.")
    Support.start("Hello")
    db.session.commit()
    run_jobs()
    assert db.session.query(Loop).one().output == "Hello."
"""


def test_each_mistake_fails_its_own_test_and_says_why(tmp_path, solidloop_postgres):
    (tmp_path / "test_it.py").write_text(USERS_TESTS)
    command = f"{shlex.quote(sys.executable)} -m pytest -p flask_solidloop.testing.fixtures -rA"
    env = {"DATABASE_URL": solidloop_postgres, "COLUMNS": "300"}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with Terminal(command, cwd=tmp_path, env=env) as pytest:
        pytest.ends(status=1)
        pytest.shows(r"FAILED .*test_unscripted - .*UnscriptedRequest")
        pytest.shows(r"ERROR .*test_unused - .*Support never asked for .*'Never said.'")
        pytest.shows(r"FAILED .*test_uncommitted - .*Call db.session.commit\(\)")
        pytest.shows(r"PASSED .*test_untouched_by_the_others")
        pytest.shows(r"PASSED .*test_no_login_carries_over")
