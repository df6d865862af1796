"""One worker process, and then twelve, on a default PostgreSQL, with tenants and a shared limit.

    python -m tests.benchmarks.fleet [--turns-a-second 40]

The model is paced, so that twelve do not fill a small machine. One worker runs first with its
share of their turns, and then with all of them.
"""

import argparse
import asyncio
import tempfile
import threading
import time
from collections import Counter

import psutil
import psycopg

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import LocalPostgres
from flask_solidloop.testing.postgres import temporary_database
from tests.benchmarks.scripted_model import ScriptedModel
from tests.benchmarks.tenants_app import FleetClerk, create_app, db
from tests.benchmarks.usage import cpu_seconds
from tests.harness.processes import Workers

THREADS, TENANTS, SECONDS = 16, 20, 40
ACTIVITY = """
    SELECT state = 'active', wait_event_type = 'Lock' FROM pg_stat_activity
    WHERE datname = current_database() AND backend_type = 'client backend'
      AND pid <> pg_backend_pid()"""


def serve(model):
    events = asyncio.new_event_loop()
    server = events.run_until_complete(asyncio.start_server(model.serve, "127.0.0.1", 0))
    threading.Thread(target=events.run_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


def measure(url, processes, rate):
    model = ScriptedModel(10, 1, processes * THREADS / rate, 200)
    config = {"MODEL_URL": serve(model)}
    with (
        create_app(SQLALCHEMY_DATABASE_URI=url, **config).app_context(),
        tempfile.TemporaryDirectory() as folder,
        Workers("tests.benchmarks.tenants_app", url, folder, **config) as workers,
        psycopg.connect(url.replace("+psycopg", ""), autocommit=True) as observer,
    ):
        upgrade(db.engine)
        for _ in range(processes):
            workers.ready()
        for number in range(600):  # A few at a time, so that their turns do not come in waves.
            FleetClerk.start(f"conversation {number}", tenant=number % TENANTS)
            db.session.commit()
            time.sleep((number < processes * THREADS) / rate)
        db.session.remove()
        db.engine.dispose()
        time.sleep(10)

        own = psutil.Process(observer.info.backend_pid)

        def server_seconds():
            return cpu_seconds(own.parent()) - cpu_seconds(own)

        cpu, turns, seen, connections = server_seconds(), model.requests, Counter(), 0
        ends_at = time.monotonic() + SECONDS
        while time.monotonic() < ends_at:
            rows = observer.execute(ACTIVITY).fetchall()
            seen.update(bool(is_waiting) for is_active, is_waiting in rows if is_active)
            connections = max(connections, len(rows))
            time.sleep(0.01)
        cpu, turns = server_seconds() - cpu, model.requests - turns
    print(
        f"| {processes} | {turns / SECONDS:.1f} | {1000 * cpu / turns:.2f} "
        f"| {seen[True] / seen.total():.1%} of {seen.total()} | {connections} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns-a-second", type=float, default=40)
    rate = parser.parse_args().turns_a_second
    print("| Workers | Turns a second | PostgreSQL, ms a turn | Lock waits | Connections |")
    with LocalPostgres() as postgres:
        for processes, its_rate in (1, rate / 12), (1, rate), (12, rate):
            with temporary_database(postgres.url) as url:
                measure(url, processes, its_rate)
