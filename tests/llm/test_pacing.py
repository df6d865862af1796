from types import SimpleNamespace

import pytest

from flask_solidloop.llm import pacing


class Clock:
    """Time passes only in `sleep`, and `load` is the share of it that the process works."""

    def __init__(self):
        self.now, self.worked, self.load = 100.0, 0.0, 0.0

    def monotonic(self):
        return self.now

    def process_time(self):
        return self.worked

    def sleep(self, seconds):
        self.now += seconds
        self.worked += self.load * seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(pacing, "time", clock := Clock())
    return clock


def crowded(streams):
    pace = pacing.Pace()
    pace.streams.update(range(streams))
    return pace


def pause_after(pace, clock, seconds, load):
    clock.load = load
    for _ in range(seconds):
        clock.sleep(1)
        pause = pace.pause()
    return pause


def test_only_many_streams_in_a_busy_process_are_paced(clock):
    assert pause_after(crowded(pacing.UNPACED_STREAMS), clock, 10, load=1) == 0
    pace = crowded(500)
    assert pause_after(pace, clock, 10, load=0.2) < pacing.SHORTEST_PAUSE
    assert pause_after(pace, clock, 10, load=1) == pacing.LONGEST_PAUSE
    assert pause_after(pace, clock, 20, load=0.2) < pacing.SHORTEST_PAUSE


def test_neither_the_first_token_nor_a_full_buffer_waits(clock):
    pace, relay = crowded(500), SimpleNamespace(has_begun=False)
    pause_after(pace, clock, 10, load=1)

    def waited(max_bytes):
        before = clock.now
        assert read(max_bytes, None) == b"token"
        return clock.now - before

    with pace.stream(lambda: relay.has_begun) as paced:
        read = paced(lambda max_bytes, timeout: b"token")
        assert (waited(100), waited(100)) == (0, 0)
        relay.has_begun = True
        assert (waited(5), waited(100), waited(100)) == (1, 0, 1)
    assert len(pace.streams) == 500
