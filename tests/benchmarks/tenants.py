"""Fair shares, limits and an outage, on two real worker processes with default settings.

python -m tests.benchmarks.tenants [PART ...]
"""

import argparse
import json
import logging
import select
import statistics
import tempfile
import threading
import time
from bisect import bisect_left
from collections import Counter
from contextlib import ExitStack, suppress
from uuid import uuid4

import psutil
import sqlalchemy as sa
from flask import Flask, request

from demo_app.services import serve
from flask_solidloop import InvalidTransition, Loop
from flask_solidloop.store.migrations import upgrade
from flask_solidloop.store.queries import lanes
from flask_solidloop.testing import temporary_postgres
from tests.benchmarks.tenants_app import Clerk, create_app, db
from tests.harness.processes import Workers
from tests.harness.waiting import until


class Model:
    """A loop's first message is its tenant, its turns, and the seconds that each takes."""

    def __init__(self):
        self.app, self.requests, self.is_down = Flask(__name__), [], False
        self.sockets, self.most_at_once, self._lock = set(), 0, threading.Lock()
        self.app.post("/v1/chat/completions")(self.answer)

    def answer(self):
        messages = request.json["messages"]
        tenant, turns, seconds = json.loads(messages[0]["content"])
        self.requests.append((time.monotonic(), tenant))
        if self.is_down:
            return {"error": {"message": "Overloaded"}}, 503
        socket = request.environ["werkzeug.socket"]
        with self._lock:  # A request ends for the server when its client hangs up.
            self.sockets = {*filter(is_open, self.sockets), socket}
            self.most_at_once = max(self.most_at_once, len(self.sockets))
        time.sleep(seconds)
        with self._lock:
            self.sockets.discard(socket)
        look = {"id": uuid4().hex, "function": {"name": "look", "arguments": "{}"}}
        message = (
            {"content": "Done."} if len(messages) // 2 + 1 >= turns else {"tool_calls": [look]}
        )
        usage = {"prompt_tokens": 100, "completion_tokens": 900 + len(self.requests) * 37 % 200}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def is_open(socket):
    return not select.select([socket], [], [], 0)[0]


class Scene(ExitStack):
    def __init__(self):
        super().__init__()
        self.model, url = Model(), self.enter_context(temporary_postgres())
        config = {"MODEL_URL": self.enter_context(serve(self.model.app, 0))}
        self.enter_context(create_app(SQLALCHEMY_DATABASE_URI=url, **config).app_context())
        self.callback(db.session.remove)
        upgrade(db.engine)
        folder = self.enter_context(tempfile.TemporaryDirectory())
        self.fleet = Workers("tests.benchmarks.tenants_app", url, folder, **config)
        self.enter_context(self.fleet)

    def work(self):
        self.workers = [self.fleet.ready(), self.fleet.ready()]

    def start(self, count, tenant="a", turns=1, seconds=0.0, **limit):
        task, state = json.dumps([tenant, turns, seconds]), {"limit": limit}
        ids = [Clerk.start(task, tenant=tenant, state=state).id for _ in range(count)]
        db.session.commit()
        return ids

    def count(self, status):
        db.session.rollback()
        return db.session.scalar(sa.select(sa.func.count()).where(Loop.status == status))

    def chat(self):
        """Seconds until its first request, and until its fifth turn has ended."""
        began, seen = time.monotonic(), len(self.model.requests)
        db.session.get(Loop, self.start(1, "chat", turns=5, seconds=0.5)[0]).wait(120)
        first = next(at for at, tenant in self.model.requests[seen:] if tenant == "chat")
        return first - began, time.monotonic() - began


def fairness(scene):
    def chats():
        return [
            statistics.median(each) for each in zip(*(scene.chat() for _ in "123"), strict=True)
        ]

    scene.work()
    idle = chats()
    scene.start(10_000, turns=3, seconds=0.5)
    time.sleep(2)
    busy = chats()
    print(f"A chat's first request: {idle[0]:.2f} s idle, {busy[0]:.2f} s behind 10,000 loops.")
    print(f"Its five turns: {idle[1]:.2f} s and {busy[1]:.2f} s, {busy[1] / idle[1]:.2f} times.")
    scene.start(500, "b", turns=1, seconds=0.5)
    scene.start(500, "c", turns=10, seconds=0.5)
    seen = len(scene.model.requests)
    time.sleep(15)
    print("Turns of three tenants:", dict(Counter(t for _, t in scene.model.requests[seen:])))


def taking(scene):
    insert = sa.text("""
        INSERT INTO dramatiq.queue (message_id, queue_name, state, message)
        SELECT gen_random_uuid(), 'solidloop_llm' || lane, 'queued',
               jsonb_build_object('options', jsonb_build_object('lane', lane))
        FROM generate_series(1, :each), unnest(CAST(:lanes AS text[])) lane""")
    rotation = lanes.Rotation("solidloop_llm")
    with db.engine.connect() as connection:
        for jobs, tenants in (102, 3), (100_002, 3), (100_000, 1000):
            names = [lanes.lane_of(0, str(number), "") for number in range(tenants)]
            connection.execute(insert, {"each": jobs // tenants, "lanes": names})
            connection.commit()
            times = []
            for _ in range(100):
                began = time.perf_counter()
                assert rotation.take(connection.exec_driver_sql, str(uuid4()), 1)
                times.append(time.perf_counter() - began)
                connection.commit()
            middle = 1000 * statistics.median(times)
            print(f"Taking one of {jobs:,} jobs of {tenants:,} tenants: {middle:.2f} ms.")


def outage(scene):
    scene.work()
    scene.model.is_down = True
    scene.start(300)
    time.sleep(10)
    seen = len(scene.model.requests)
    time.sleep(170)
    probes, scene.model.is_down, back = len(scene.model.requests) - seen, False, time.monotonic()
    until(lambda: scene.count("completed") + scene.count("failed") == 300, 120)
    print(f"{seen} requests in the outage's first 10 s, and {probes} in the other 170 s.")
    print(f"{scene.count('failed')} of 300 failed. All ended in {time.monotonic() - back:.1f} s.")


def concurrent(scene):
    scene.work()
    scene.start(300, turns=2, seconds=0.1, key="seats", concurrent=5)
    for number in range(4):
        time.sleep(1)
        for loop in db.session.scalars(sa.select(Loop).filter_by(status="running").limit(2)).all():
            with suppress(InvalidTransition):
                loop.stop()
        db.session.commit()
        scene.workers[number].kill()
        scene.workers.append(scene.fleet.ready())
    until(lambda: scene.count("completed") + scene.count("stopped") == 300, 120)
    time.sleep(1)
    left = db.session.scalar(sa.text("SELECT count(*) FROM solid_loop.limit_slots"))
    print(f"concurrent=5: at most {scene.model.most_at_once} at once, and {left} slots left.")


def rate(scene):
    scene.work()
    scene.start(600, key="rate", requests=100, per=10)
    until(lambda: scene.count("completed") == 600, 120)
    times = sorted(at for at, _ in scene.model.requests)
    most = max(bisect_left(times, at + 10) - index for index, at in enumerate(times))
    used = 50 / (times[500] - times[0])
    print(f"requests=100, per=10: at most {most} in any window, and {used:.0%} of it used.")


def cap(scene):
    scene.work()
    scene.start(200, seconds=0.2, key="spend", cost=50, per="month")
    time.sleep(10)
    spent = db.session.scalar(sa.select(sa.func.sum(Loop.cost)))
    print(f"cost=50: {spent:.2f} spent by {scene.count('completed')} of 200 loops.")


def idle(scene):
    scene.work()
    backend = psutil.Process(db.session.scalar(sa.text("SELECT pg_backend_pid()")))
    db.session.rollback()

    def seconds():
        server, workers = backend.parent(), [psutil.Process(each.pid) for each in scene.workers]
        groups = workers, [server, *server.children()]
        return [sum(sum(each.cpu_times()[:4]) for each in group) for group in groups]

    def percents():
        time.sleep(5)
        before = seconds()
        time.sleep(100)
        ours, theirs = (after - was for after, was in zip(seconds(), before, strict=True))
        return f"workers {ours:.1f}% of a core, PostgreSQL {theirs:.1f}%"

    print(f"With no loops: {percents()}.")
    for tenant in map(str, range(100)):
        scene.start(101, tenant, key=tenant, requests=1, per="month")
    until(lambda: scene.count("waiting") == 10_000, 600)
    print(f"10,000 loops wait on 100 keys: {percents()}.")


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (fairness, taking, outage, concurrent, rate, cap, idle)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    for name in parser.parse_args().parts or parts:
        with Scene() as scene:
            parts[name](scene)
