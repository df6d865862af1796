"""A worker's CPU time beside loops that only wait, and its memory over many turns.

python -m tests.benchmarks.endurance [--waiting 10000] [--turns 50000]
"""

import argparse
import tempfile
import time
from datetime import timedelta

import psutil
import sqlalchemy as sa

from flask_solidloop import Loop
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres, call
from tests.benchmarks.usage import cpu_seconds, memory
from tests.harness.model import ModelServer
from tests.harness.processes import Workers
from tests.harness.site import Site

IDLE_SECONDS, TURNS_EACH, SAMPLES = 30, 25, 10


def rule(body):
    if body["messages"][0]["content"] == "Refund.":
        return call("refund")
    return call("pid") if len(body["messages"]) < 2 * TURNS_EACH - 1 else "Done."


def run_all(site, agent, content, count):
    """It keeps ids, since each commit goes through every row that the session holds."""
    ids = [site.start(agent, content).id for _ in range(count)]
    return {site.db.session.get_one(Loop, each).wait().status for each in ids}


def report_idle(waiting, **processes):
    before = {name: cpu_seconds(process) for name, process in processes.items()}
    time.sleep(IDLE_SECONDS)
    for name, process in processes.items():
        share = (cpu_seconds(process) - before[name]) / IDLE_SECONDS
        print(f"Idle beside {waiting:,} loops: {name} uses {share:.1%} of a core", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=50_000)
    options = parser.parse_args()
    with (
        LocalPostgres() as postgres,
        tempfile.TemporaryDirectory() as folder,
        ModelServer(rule) as model,
        Workers("tests.jobs.app", postgres.url, folder, MODEL_URL=model.url) as fleet,
        Site(postgres.url) as site,
    ):
        upgrade(sa.create_engine(postgres.url, poolclass=sa.NullPool))
        agent, worker = site.agent(), psutil.Process(fleet.ready().pid)
        postmaster = psutil.Process(site.sql("SELECT pg_backend_pid()")[0][0]).parent()

        report_idle(0, worker=worker, postgres=postmaster)
        assert run_all(site, agent, "Refund.", options.waiting // 2) <= {"waiting"}
        for _ in range(options.waiting // 2):
            site.start(agent, at=timedelta(days=1))
        time.sleep(90)  # For autovacuum to finish with them.
        report_idle(options.waiting, worker=worker, postgres=postmaster)

        loops = options.turns // SAMPLES // TURNS_EACH
        for sample in range(1, SAMPLES + 1):
            assert run_all(site, agent, "Work.", loops) <= {"completed"}
            model.requests.clear()
            turns = sample * loops * TURNS_EACH
            print(f"After {turns:,} turns: {sum(memory(worker)) / 2**20:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
