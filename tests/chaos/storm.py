"""Kills workers and PostgreSQL under running loops, and checks that nothing was lost or doubled.

python -m tests.chaos.storm [--loops 400 --kills 300 --restarts 2 --silences 5 --seed 1]

It also freezes a worker past its lease, and fails over to a synchronous standby. Every setting is
at its default.
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psycopg
import sqlalchemy as sa

from flask_solidloop import InvalidTransition, Loop, ToolCall
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres
from flask_solidloop.testing.binaries import find_binaries
from tests.chaos.app import Parent, create_app, db, plan, rule
from tests.harness.invariants import check_invariants, check_ledger
from tests.harness.model import ModelServer
from tests.harness.processes import Workers
from tests.harness.proxy import Proxy
from tests.harness.waiting import until

TOOLS = ["book", "book", "book_and_commit", "refund", "order", "child"]
HOLDERS = """SELECT pid FROM solid_loop.workers JOIN solid_loop.{} work
             ON left(claim::text, 18) = left(workers.id::text, 18)"""
UNFINISHED = """SELECT (SELECT count(*) FROM solid_loop.loops WHERE finished_at IS NULL)
                     + (SELECT count(*) FROM solid_loop.callbacks)"""
EXPECTED_ENTRIES = """
    SELECT 'call', id FROM solid_loop.tool_calls WHERE name <> 'child'
    UNION ALL SELECT 'message', id FROM solid_loop.messages WHERE NOT hidden
    UNION ALL SELECT 'finished', id FROM solid_loop.loops"""
TALLY = """
    SELECT (SELECT count(*) FROM solid_loop.loops) AS loops,
           count(*) AS calls, sum(reclaims) AS reclaimed_calls,
           count(*) FILTER (WHERE decided_by = 'retry') AS interrupted_approvals,
           (SELECT count(*) FROM solid_loop.messages WHERE status = 'failed') AS lost_turns,
           (SELECT count(*) FROM solid_loop.messages WHERE is_checkpoint) AS checkpoints
    FROM solid_loop.tool_calls"""


def synchronous_standby(primary, folder, settings):
    """A copy of the server, without which the primary commits nothing."""
    data, address = Path(folder, "standby"), primary.url.replace("+psycopg", "")
    copy = [find_binaries().joinpath("pg_basebackup"), "--dbname", address, "--pgdata", data]
    subprocess.run([*copy, "--write-recovery-conf", "--checkpoint=fast"], check=True)
    if os.geteuid() == 0:
        subprocess.run(["chown", "-R", "nobody", data], check=True)
    with psycopg.connect(address, autocommit=True) as connection:
        connection.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        connection.execute("SELECT pg_reload_conf()")
    return LocalPostgres(data, settings=settings)


class Storm(ExitStack):
    def __init__(self, seed, workers=3):
        super().__init__()
        self.random, self.unstarted = random.Random(seed), 0
        folder = self.enter_context(tempfile.TemporaryDirectory())
        settings = {"max_connections": 200}
        self.postgres = self.enter_context(LocalPostgres(settings=settings))
        self.standby = self.enter_context(synchronous_standby(self.postgres, folder, settings))
        self.model = self.enter_context(ModelServer(rule))
        servers = self.postgres.url, self.standby.url
        hosts = ",".join(sa.make_url(url).query["host"] for url in servers)
        primary = "target_session_attrs=read-write"
        url = f"postgresql+psycopg://postgres@/postgres?host={hosts}&port=5432,5432&{primary}"
        options = {"pool_pre_ping": True}
        app = create_app(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=options)
        self.enter_context(app.app_context())
        self.callback(db.engine.dispose)
        self.callback(db.session.remove)
        upgrade(db.engine)
        db.create_all()
        # The first worker reaches the database through the proxy.
        self.proxy = self.enter_context(Proxy(*servers, server_gives_up=25))
        urls = [f"{self.proxy.url}?{primary}", *[url] * (workers - 1)]
        self.fleets = [self.enter_context(Workers("tests.chaos.app", u, folder)) for u in urls]
        self.workers = [fleet.start("--threads=8") for fleet in self.fleets]

    def run(self, loops, kills, restarts, silences):
        blows = [self.kill] * kills + [self.restart_postgres] * restarts + [self.silence] * silences
        blows += [self.freeze, self.fail_over]
        self.random.shuffle(blows)
        self.unstarted = loops
        for done, blow in enumerate(blows):
            self.start_loops(self.unstarted // (len(blows) - done))
            blow(self.worker_holding("loops" if done % 2 else "tool_calls"))
        until(lambda: self.play_people() or not self.ask(UNFINISHED)[0][0], 150 + loops)
        return self.verify()

    def start_loops(self, count):
        for _ in range(count):
            rounds = [self.random.sample(TOOLS, self.random.randint(0, 2)) for _ in range(3)]
            Parent.start(plan(rounds, self.random.uniform(0.1, 0.4)), state={"url": self.model.url})
            db.session.commit()
        self.unstarted = max(0, self.unstarted - count)

    def worker_holding(self, table):
        """Waits for one that is in a turn, or in a tool, so that no blow is wasted."""

        def busy():
            self.play_people()
            pids = {pid for (pid,) in self.ask(HOLDERS.format(table))}
            found = [worker for worker in self.workers if worker.pid in pids]
            if not found and not self.ask(UNFINISHED)[0][0]:
                self.start_loops(1)
            return found

        return self.random.choice(until(busy, 120))

    def kill(self, worker):
        worker.kill()
        self.replace(worker)

    def freeze(self, worker):
        worker.send_signal(signal.SIGSTOP)
        self.later(25, worker.send_signal, signal.SIGCONT)
        self.replace(worker)

    def silence(self, worker):
        self.proxy.swallow()
        self.later(self.random.uniform(1, 10), self.proxy.let_new_through)

    def fail_over(self, worker):
        self.postgres.crash()
        self.postgres = self.standby
        with psycopg.connect(self.standby.url.replace("+psycopg", "")) as connection:
            connection.execute("SELECT pg_promote()")

    def replace(self, worker):
        place = self.workers.index(worker)
        self.workers[place] = self.fleets[place].start("--threads=8")

    def later(self, seconds, function, *args):
        timer = threading.Timer(seconds, function, args)
        timer.start()
        self.callback(timer.cancel)

    def restart_postgres(self, worker):
        self.postgres.crash()
        self.postgres.start()

    def play_people(self):
        decisions = {
            "awaiting_approval": lambda made: made.approve(by="approval"),
            "deferred": lambda made: made.complete("Delivered."),
            "interrupted": lambda made: made.retry(by="retry"),
        }
        for made in db.session.scalars(
            sa.select(ToolCall).where(ToolCall.status.in_(decisions))
        ).all():
            with suppress(InvalidTransition, KeyError):
                decisions[made.status](made)
            db.session.commit()
        db.session.rollback()

    def verify(self):
        endings = Counter((loop.status, loop.error) for loop in db.session.scalars(sa.select(Loop)))
        assert list(endings) == [("completed", None)], endings
        assert (
            self.ask("SELECT name, error FROM solid_loop.tool_calls WHERE status <> 'completed'")
            == []
        )
        entries, expected = (
            Counter(map(tuple, self.ask(q)))
            for q in ("SELECT kind, ref FROM entry", EXPECTED_ENTRIES)
        )
        assert entries == expected, f"doubled: {entries - expected}, lost: {expected - entries}"
        check_invariants(db.session.connection())
        check_ledger(db.session.connection())
        return self.ask(TALLY)[0]._asdict()

    def ask(self, query):
        with db.engine.connect() as connection:
            return connection.execute(sa.text(query)).all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"loops": 400, "kills": 300, "restarts": 2, "silences": 5, "seed": 1}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with Storm(given.seed) as storm:
        tally = storm.run(given.loops, given.kills, given.restarts, given.silences)
    print("Every loop completed, with each write once.", tally)
