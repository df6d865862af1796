"""Kills workers and PostgreSQL under running loops, and checks that nothing was lost or doubled.

python -m tests.chaos.storm [--loops 200 --kills 50 --restarts 2 --seed 1]
"""

import argparse
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress

import sqlalchemy as sa

from flask_solidloop import InvalidTransition, Loop, ToolCall
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres
from tests.chaos.app import Parent, create_app, db, plan, rule
from tests.harness.invariants import check_invariants
from tests.harness.model import ModelServer
from tests.harness.processes import Workers
from tests.harness.waiting import until

LEASE = 2
TOOLS = ["book", "book", "book_and_commit", "refund", "order", "child"]
HOLDERS = """SELECT pid FROM solid_loop.workers
             WHERE held && ARRAY(SELECT claim FROM solid_loop.{} WHERE claim IS NOT NULL)"""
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


class Storm(ExitStack):
    def __init__(self, seed, workers=3):
        super().__init__()
        self.random, self.unstarted = random.Random(seed), 0
        self.postgres = self.enter_context(LocalPostgres(settings={"max_connections": 200}))
        self.model = self.enter_context(ModelServer(rule))
        url, options = self.postgres.url, {"pool_pre_ping": True}
        app = create_app(SQLALCHEMY_DATABASE_URI=url, SQLALCHEMY_ENGINE_OPTIONS=options)
        self.enter_context(app.app_context())
        self.callback(db.engine.dispose)
        self.callback(db.session.remove)
        upgrade(db.engine)
        db.create_all()
        # With kills this dense, a blameless step would reach the usual MAX_RECLAIMS.
        settings = {"lease_seconds": LEASE, "reap_interval": 0.5, "max_reclaims": 1000}
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.fleet = self.enter_context(Workers("tests.chaos.app", url, folder, **settings))
        self.workers = [self.fleet.start("--threads=8") for _ in range(workers)]

    def run(self, loops, kills, restarts):
        blows = [self.kill] * kills + [self.restart_postgres] * restarts + [self.freeze]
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
            if not self.ask(UNFINISHED)[0][0]:
                self.start_loops(1)
            pids = {pid for (pid,) in self.ask(HOLDERS.format(table))}
            return [worker for worker in self.workers if worker.pid in pids]

        return self.random.choice(until(busy, 120))

    def kill(self, worker):
        worker.kill()
        self.workers[self.workers.index(worker)] = self.fleet.start("--threads=8")

    def freeze(self, worker):
        worker.send_signal(signal.SIGSTOP)
        time.sleep(2.5 * LEASE)
        worker.send_signal(signal.SIGCONT)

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
        return self.ask(TALLY)[0]._asdict()

    def ask(self, query):
        with db.engine.connect() as connection:
            return connection.execute(sa.text(query)).all()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"loops": 200, "kills": 50, "restarts": 2, "seed": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    with Storm(given.seed) as storm:
        tally = storm.run(given.loops, given.kills, given.restarts)
    print("Every loop completed, with each write once.", tally)
