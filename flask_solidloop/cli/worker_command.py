"""`flask solidloop worker`."""

import faulthandler
import gc
import logging
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from itertools import count, takewhile
from typing import Any

import click
import sqlalchemy as sa
from flask.cli import with_appcontext

from flask_solidloop.engine.runtime import Runtime, current_runtime
from flask_solidloop.errors import did_you_mean
from flask_solidloop.jobs.supervisor import supervise
from flask_solidloop.jobs.worker import Worker
from flask_solidloop.llm.pricing import price_tables
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.transactions import sleep_before_retry

logger = logging.getLogger("flask_solidloop")

SHORTEST_GIL_LIMIT = 10
# libpq gives no code for an error while connecting.
_WRONG_SETTINGS = re.compile(r"authentication failed|does not exist|pg_hba\.conf|no password")


def _queues(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> frozenset[Queue]:
    known = {queue.name.lower(): queue for queue in Queue}
    names = [
        name.removeprefix("solidloop_")
        for name in " ".join(given).replace(",", " ").lower().split()
    ]
    for name in names:
        if name not in known:
            raise click.BadParameter(f"There is no queue {name!r}. {did_you_mean(name, known)}")
    return frozenset(known[name] for name in names or known)


@click.command()
@click.option(
    "--threads",
    type=click.IntRange(1, 10_000),
    default=16,
    show_default=True,
    help="Model turns and tool calls that one process runs at once.",
)
@click.option(
    "--processes",
    type=click.IntRange(1, 1000),
    help="Run this many child processes, and restart one that dies.",
)
@click.option(
    "--queues",
    multiple=True,
    callback=_queues,
    metavar="NAMES",
    help="llm for model turns, tool for tools and hooks.  [default: llm,tool]",
)
@click.option("--supervisor", type=int, hidden=True)
@with_appcontext
def worker(
    threads: int, processes: int | None, queues: frozenset[Queue], supervisor: int | None
) -> None:
    """Run agents. SIGTERM or Ctrl-C lets work finish, and a second one hands it back at once."""
    _show_logs()
    runtime, signals = current_runtime(), _count_signals()
    if not _wait_for_database(runtime, signals):
        return None
    if processes and not supervisor:
        runtime.engine.dispose()
        command = [sys.executable, *sys.orig_argv[1:], f"--supervisor={os.getpid()}"]
        return supervise(command, processes, signals)

    price_tables()  # Or the first turn, which may be one that was handed back, waits for them.
    gc.freeze()  # What is loaded by now stays, and need not be searched for garbage again.
    running = Worker(runtime, threads, queues)
    running.start()
    agents = ", ".join(runtime.agents) or "none (is their module imported?)"
    logger.info("Worker %s is ready, with %s threads. Agents: %s.", os.getpid(), threads, agents)
    while not signals() and supervisor in (None, os.getppid()):
        if running.has_too_many_hung_threads:
            logger.error("Worker %s has too many hung threads, and starts afresh.", os.getpid())
            break
        # No Python thread can run while a tool holds the GIL. This timer is a thread in C: if it
        # is not set again in time, it prints every thread's traceback and ends the process.
        limit = max(runtime.settings.lease_seconds, SHORTEST_GIL_LIMIT)
        faulthandler.dump_traceback_later(limit, exit=True, file=2)
        time.sleep(0.25)
    faulthandler.cancel_dump_traceback_later()
    logger.info("Worker %s is shutting down.", os.getpid())
    running.stop(hurry=lambda: signals() > 1)
    if not signals() and supervisor in (None, os.getppid()):
        os.execv(sys.executable, sys.orig_argv)  # Only that ends a thread.
    return None


def _wait_for_database(runtime: Runtime, signals: Callable[[], int]) -> bool:
    """Wait while the server is down or full. Returns false if a signal came first."""
    for attempt in takewhile(lambda _: not signals(), count()):
        try:
            with runtime.side_engine() as engine, engine.connect() as connection:
                runtime.require_schema(connection)
                return True
        except sa.exc.OperationalError as error:
            if _WRONG_SETTINGS.search(str(error)):
                raise
            sleep_before_retry(error, attempt)
    return False


def _count_signals() -> Callable[[], int]:
    received: list[Any] = []
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, lambda number, frame: received.append(number))
    return received.__len__


def _show_logs() -> None:
    """Send our logs to the terminal, unless the app has configured logging."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logger.level or logging.INFO)
