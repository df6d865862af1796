"""How long a turn stands still after its worker is killed, or hands it back.

    python -m tests.benchmarks.recovery

Every setting is at its default, but for a shutdown that hands work back without waiting for it.
"""

import argparse
import queue
import random
import signal
import statistics
import tempfile
import threading
import time

from flask_solidloop.store.migrations import upgrade
from flask_solidloop.testing import temporary_postgres
from tests.chaos.app import Child, create_app, db
from tests.harness.model import ModelServer
from tests.harness.processes import Workers


def measure(repeat: int) -> None:
    arrivals, never = queue.SimpleQueue(), threading.Event()

    def stall(body):
        arrivals.put(time.monotonic())
        return ["Thinking", never.wait]

    with (
        temporary_postgres() as url,
        tempfile.TemporaryDirectory() as folder,
        ModelServer(stall) as model,
        Workers("tests.chaos.app", url, folder, shutdown_seconds=0) as fleet,
        create_app(SQLALCHEMY_DATABASE_URI=url).app_context(),
    ):
        upgrade(db.engine)
        db.create_all()
        worker = fleet.ready()
        for blow in (signal.SIGKILL, signal.SIGTERM):
            waits = []
            for _ in range(repeat):
                loop = Child.start("Hello", state={"url": model.url})
                db.session.commit()
                arrivals.get(timeout=60)
                heir = fleet.ready()
                time.sleep(random.uniform(0, 3))  # Anywhere between two renewals of the lease.
                worker.send_signal(blow)
                struck = time.monotonic()
                waits.append(arrivals.get(timeout=60) - struck)
                worker = heir
                loop.stop()
                db.session.commit()
            middle = statistics.median(waits)
            print(f"{blow.name}: median {middle:.2f} s, longest {max(waits):.2f} s, of {repeat}")
        never.set()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=20)
    measure(parser.parse_args().repeat)
