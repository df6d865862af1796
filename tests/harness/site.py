"""A host app with two models of its own, and shorthands for what tests do to it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import sqlalchemy as sa
from flask import Flask
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop import Agent, Loop, Message, Provider, SolidLoop, Toolset
from flask_solidloop.engine.steps.executor import Executor
from flask_solidloop.jobs.inline import due_jobs
from flask_solidloop.jobs.worker import Worker
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.testing import run_jobs, skip_time
from tests.harness.invariants import check_invariants
from tests.harness.waiting import until


class Died(BaseException):
    """A failpoint: nothing catches it, so a step ends as it would with its process."""


def die(*_):
    raise Died


class Site(ExitStack):
    def __init__(self, url, **config):
        """A setting in lower case gets the SOLIDLOOP_ prefix."""
        super().__init__()
        self.url = url
        self.app = app = Flask(__name__)
        app.config.update(SQLALCHEMY_DATABASE_URI=url, TESTING=True, SECRET_KEY="only for tests")
        app.config["SOLIDLOOP_SHUTDOWN_SECONDS"] = 0
        app.config.update(
            {k if k.isupper() else f"SOLIDLOOP_{k.upper()}": v for k, v in config.items()}
        )
        self.db = db = SQLAlchemy(app)
        self.solidloop = SolidLoop(app)
        self.runtime = app.extensions["solidloop"]
        self.executor = Executor(self.runtime)
        self.tools = Toolset("shop")

        class Customer(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            name = db.Column(db.Text)

        class Note(db.Model):
            id = db.Column(db.Integer, primary_key=True)
            text = db.Column(db.Text)

        self.Customer, self.Note = Customer, Note
        self.callback(self.runtime.engine.dispose)
        self._workers = []
        self.callback(self._await_late_steps)
        self.enter_context(app.app_context())
        db.create_all()
        self._threads = self.enter_context(ThreadPoolExecutor(8))
        self.callback(db.session.remove)

    def agent(self, name="Support", **settings):
        """Registers an agent that has `site.tools`. Functions among the settings are methods."""
        usual = {
            "provider": Provider("test", base_url="http://model.test/v1"),
            "mcps": [self.tools],
        }
        return self.solidloop.agent(type(name, (Agent,), usual | settings))

    def start(self, agent, content="Hello", **options):
        loop = agent.start(content, **options)
        self.commit()
        return loop

    def run(self, agent, content="Hello", **options):
        loop = self.start(agent, content, **options)
        run_jobs()
        return loop

    def commit(self, *_):
        """Takes arguments so that `site.commit(loop.pause())` reads as one act."""
        self.db.session.commit()

    def add(self, row):
        self.commit(self.db.session.add(row))
        return row

    def note(self, text):
        self.db.session.add(self.Note(text=text))

    def notes(self):
        return sorted(text for (text,) in self.sql("SELECT text FROM note"))

    def sql(self, statement, **values):
        with self.runtime.engine.begin() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def fresh(self, row):
        self.db.session.rollback()
        self.db.session.expire_all()
        return row

    def until(self, condition):
        """Each look is at the database as it is now."""
        return until(lambda: self.fresh(condition)())

    def all_messages(self, loop):
        """The hidden ones too."""
        rows = sa.select(Message).filter_by(loop_id=self.fresh(loop).id).order_by(Message.id)
        return self.db.session.scalars(rows).all()

    def meanwhile(self, function, *args):
        """Calls it as another request would, on another connection, and commits. A future."""

        def request():
            with self.app.app_context():
                result = function(*args)
                self.commit()
                return result

        return self._threads.submit(request)

    def elsewhere(self, loop_id, control):
        """Applies a control from outside the loop's own step, and waits for its commit."""
        return self.meanwhile(lambda: control(self.db.session.get(Loop, loop_id))).result(30)

    def until_blocked(self, count=1):
        waiting = """SELECT count(*) FROM pg_stat_activity
                     WHERE datname = current_database() AND wait_event_type = 'Lock'"""
        until(lambda: self.sql(waiting)[0][0] >= count)

    def jobs(self):
        return due_jobs(self.executor)

    def claim(self, job=None):
        """Claims the next step, and leaves it to the test to `finish` it, or never to."""
        return self.executor.claim(job or self.jobs()[0])

    def finish(self, step):
        step.run(claimant=lambda: None)
        self.fresh(None)

    def run_until_death(self):
        with pytest.raises(Died):
            run_jobs()

    def reap_later(self):
        """Reaps once the leases have run out."""
        skip_time(3600)
        return self.solidloop.reap()

    def worker(self, threads=4, queues=frozenset(Queue)):
        """A real worker, on threads of this process."""
        worker = Worker(self.runtime, threads, frozenset(queues))
        worker.start()
        self.callback(worker.stop)
        self._workers.append(worker)
        return worker

    def _await_late_steps(self):
        """A hung tool that is let go writes its wire log, which must not outlast the pool."""
        for thread in {
            step.thread for each in self._workers for step in list(each._executor.steps)
        }:
            thread.join(5)

    def check(self):
        self.db.session.rollback()
        with self.runtime.engine.connect() as connection:
            check_invariants(connection)


def said(loop):
    """The history as (role, text)."""
    return [(message.role, message.text) for message in loop.messages]


def sent(request):
    """The same, of a request in the `openai` dialect."""
    return [(message["role"], message.get("content") or "") for message in request["messages"]]
