"""OAuth with real workers, a real web server and a browser, some of which are killed."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import sqlalchemy as sa
from playwright.sync_api import expect

from flask_solidloop import Loop
from flask_solidloop.testing import call
from tests.harness.browser import chromium
from tests.harness.model import Gate
from tests.harness.processes import Workers
from tests.harness.waiting import until
from tests.mcp.authorization_server import Tracker
from tests.mcp.programs import Program

pytestmark = pytest.mark.slow

APP = "tests.mcp.oauth_app"


class Fleet:
    def __init__(self, site, model, folder):
        self.site, self.agent = site, site.agent()
        self.tracker = site.enter_context(Tracker())
        model.rule = lambda body: (
            "Done." if body["messages"][-1]["role"] == "tool" else call("whoami")
        )
        config = {"MODEL": model.url, "TRACKER": self.tracker.url, "SECRET_KEY": "only for tests"}
        self.workers = site.enter_context(Workers(APP, site.url, folder, **config))
        options = ["--preload", "--no-control-socket", "--bind=127.0.0.1:{port}"]
        command = [sys.executable, "-m", "gunicorn", *options, f"{APP}:app"]
        self.web = site.enter_context(Program(*command, **self.workers.env))
        self.person = site.enter_context(httpx.Client(follow_redirects=True, timeout=60))

    def start(self, count=1):
        loops = [self.agent.start("Who am I?") for _ in range(count)]
        self.site.commit()
        return loops

    def until(self, loops, state):
        read = sa.select(sa.func.coalesce(Loop.waiting_for, Loop.status).cast(sa.Text))
        read = read.where(Loop.id.in_([loop.id for loop in loops]))
        until(lambda: set(self.site.fresh(self.site.db.session).scalars(read)) == {state}, 90)

    def connect(self, loop):
        page = self.person.get(f"{self.web.url}/loops/{loop.id}")
        return self.person.get(f"{page.url}&account=first")

    def kill_web_process(self):
        """Gunicorn starts another in its place."""
        [child] = psutil.Process(self.web.process.pid).children()
        os.kill(child.pid, signal.SIGKILL)

    def kill_at(self, name, act, kill):
        """Do `act`, and `kill` once the authorization server has acted but not yet answered."""
        self.tracker.gates[name] = gate = Gate()
        with ThreadPoolExecutor() as threads:
            acting = threads.submit(act)
            gate.reached()
            kill()
            gate.open()
        return acting.exception()


@pytest.fixture
def fleet(site, model, tmp_path):
    fleet = Fleet(site, model, tmp_path)
    yield fleet
    assert [s for s in fleet.tracker.secrets if s in fleet.workers.log.read_text()] == []


def test_a_person_connects_in_a_browser_while_processes_die(fleet):
    worker, loops = fleet.workers.ready(), fleet.start()
    fleet.until(loops, "authorization")
    worker.kill()
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"{fleet.web.url}/loops/{loops[0].id}")
        fleet.kill_web_process()
        page.get_by_label("Account").fill("first")
        page.get_by_role("button", name="Allow").click()
        expect(page.get_by_role("heading")).to_have_text("Connected")
    fleet.workers.start()
    fleet.until(loops, "completed")
    assert fleet.tracker.calls == ["first"]


def test_a_kill_inside_any_request_to_the_issuer_loses_no_loop(fleet):
    worker, loops, tracker = fleet.workers.ready(), fleet.start(), fleet.tracker
    fleet.until(loops, "authorization")
    waiting = Loop(id=loops[0].id)
    for name in "register", "exchange":
        error = fleet.kill_at(name, lambda: fleet.connect(waiting), fleet.kill_web_process)
        assert isinstance(error, httpx.TransportError)

    # The tokens are stored, and the callback has not let the loop go on.
    with fleet.site.runtime.engine.begin() as host:
        host.execute(sa.select(Loop.id).with_for_update())
        assert fleet.connect(waiting).status_code == 200
        fleet.kill_web_process()
    fleet.until(loops, "completed")

    # The rotated refresh token dies with the worker, so the person is asked again.
    tracker.expire()
    tracker.gates["refresh"] = gate = Gate()
    loops = fleet.start()
    gate.reached()
    worker.kill()
    gate.open()
    fleet.workers.start()
    fleet.until(loops, "authorization")
    fleet.connect(loops[0])
    fleet.until(loops, "completed")
    assert tracker.calls == ["first", "first"]


def test_fifty_loops_on_three_workers_refresh_once(fleet):
    for worker in [fleet.workers.start() for _ in range(3)]:
        ready = f"Worker {worker.pid} is ready"
        until(lambda ready=ready: ready in fleet.workers.log.read_text(), 60)
    loops, tracker = fleet.start(), fleet.tracker
    fleet.until(loops, "authorization")
    fleet.connect(loops[0])
    fleet.until(loops, "completed")

    tracker.expire()
    tracker.gates["refresh"] = gate = Gate()
    loops = fleet.start(50)
    gate.reached()
    fleet.site.until_blocked(2)  # The other two workers want to refresh too.
    gate.open()
    fleet.until(loops, "completed")
    assert (tracker.counts["refresh"], tracker.counts["reuse"]) == (1, 0)

    tracker.revoke()
    loops = fleet.start(50)
    fleet.until(loops, "authorization")
    assert len(fleet.site.sql("SELECT FROM solid_loop.oauth_consents WHERE given_at IS NULL")) == 1
    fleet.connect(loops[0])
    fleet.until(loops, "completed")
    assert len(tracker.calls) == 101
