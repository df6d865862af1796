from contextlib import ExitStack
from threading import Event, Thread

import pytest

from flask_solidloop.engine.steps import commit_semaphore
from tests.harness.waiting import until


class Crowd(ExitStack):
    """Threads that stay inside until they are told to leave."""

    def __init__(self, width):
        super().__init__()
        self.gate, self.entered, self.leaves = commit_semaphore.CommitSemaphore(width), [], []

    def arrive(self, count):
        for number in range(len(self.leaves), len(self.leaves) + count):
            self.leaves.append(leave := Event())
            thread = Thread(target=self._visit, args=[number, leave])
            thread.start()
            self.callback(thread.join)
            until(lambda: len(self.entered) + len(self.gate._waiting) == len(self.leaves))
        self.callback(lambda: [leave.set() for leave in self.leaves])

    def _visit(self, number, leave):
        with self.gate.slot():
            self.entered.append(number)
            leave.wait(30)


@pytest.mark.parametrize(("share", "inside"), [(0.3, 4), (0.95, 2)])
def test_a_few_pass_in_order_and_fewer_when_the_core_is_full(monkeypatch, share, inside):
    monkeypatch.setattr(commit_semaphore.pace, "share", lambda: share)
    monkeypatch.setattr(commit_semaphore, "STALL_SECONDS", 60)
    with Crowd(width=4) as crowd:
        crowd.arrive(6)
        assert crowd.entered == list(range(inside))
        crowd.leaves[0].set()
        until(lambda: len(crowd.entered) > inside)
        assert crowd.entered == list(range(inside + 1))


def test_a_line_that_stands_still_is_walked_past_and_keeps_its_width(monkeypatch):
    monkeypatch.setattr(commit_semaphore, "STALL_SECONDS", 0.05)
    with Crowd(width=1) as crowd:
        crowd.arrive(2)
        until(lambda: crowd.entered == [0, 1])
        monkeypatch.setattr(commit_semaphore, "STALL_SECONDS", 60)
        crowd.leaves[1].set()
        crowd.arrive(1)
        assert crowd.entered == [0, 1]
        crowd.leaves[0].set()
        until(lambda: crowd.entered == [0, 1, 2])
