"""Keeps several worker processes running."""

import logging
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

logger = logging.getLogger("flask_solidloop")

SHORTEST_LIFE = 2
"""Seconds between two starts in one place, so that a child that cannot start does not spin."""


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    started: float


def supervise(command: Sequence[str], processes: int, signals: Callable[[], int]) -> None:
    """Restarts a child that ends. Each signal is passed on, and it returns when all have ended."""

    def start() -> _Child:
        # In a session of its own, or Ctrl-C would reach it twice: from the terminal, and from us.
        return _Child(subprocess.Popen(command, start_new_session=True), time.monotonic())

    children = [start() for _ in range(processes)]
    while not signals():
        for place, child in enumerate(children):
            status = child.process.poll()
            if status is not None and time.monotonic() - child.started > SHORTEST_LIFE:
                logger.warning(
                    "Worker %s ended with %s. Starting another.", child.process.pid, status
                )
                children[place] = start()
        time.sleep(0.1)

    passed_on = 0
    while living := [child.process for child in children if child.process.poll() is None]:
        if signals() > passed_on:
            passed_on += 1
            for process in living:
                process.terminate()
        time.sleep(0.05)
