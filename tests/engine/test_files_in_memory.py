"""A worker bounds the files that its turns hold at once, and reads a loop's files once."""

import time

import pytest

from flask_solidloop.engine.runtime import file_semaphore
from flask_solidloop.store.models import attachments
from flask_solidloop.testing import call, run_jobs, script
from tests.benchmarks.large_inputs import images
from tests.harness.model import Gate
from tests.harness.waiting import until


@pytest.fixture
def one_at_a_time(monkeypatch):
    monkeypatch.setattr(file_semaphore, "CAPACITY", 1)
    monkeypatch.setattr(file_semaphore, "SMALL_BYTES", 0)


@pytest.fixture
def reads(monkeypatch):
    """The loop and the number of files of each read."""
    seen, load = [], attachments.load

    def counting(connection, loop_id, parts):
        seen.append((loop_id, len(parts)))
        return load(connection, loop_id, parts)

    monkeypatch.setattr(attachments, "load", counting)
    return seen


def start_in_line(site, agent, files):
    """Starts a loop, and returns when its turn holds the semaphore or waits for it."""
    line = site.runtime.file_semaphore._sizes
    earlier = set(line)
    loop = site.start(agent, files)
    until(lambda: set(line) - earlier)
    return loop


@pytest.mark.slow
def test_a_turn_waits_for_others_large_files_and_one_with_small_files_does_not(site, model, reads):
    gates, files = [Gate(), Gate()], images(1, 22 * 2**20) * 2
    model.says(*([gate, "Large."] for gate in gates), "Small.", "Last.")
    agent = site.agent(provider=model.provider(context_window=10**6))
    site.worker(threads=16)
    running = []
    for gate in gates:
        running.append(site.start(agent, files))
        gate.reached()
    waiting = start_in_line(site, agent, files)
    assert site.start(agent, images(1, 2**20)).wait(30).output == "Small."
    assert (len(reads), len(model.requests)) == (3, 3)

    gates[0].open()
    assert waiting.wait(60).output == "Last."
    gates[1].open()
    assert [loop.wait(60).output for loop in running] == ["Large."] * 2


@pytest.mark.usefixtures("one_at_a_time")
def test_the_wait_counts_against_neither_max_duration_nor_a_budget(site, model):
    model.says([gate := Gate(), "First."], "Second.")
    site.worker()
    site.start(site.agent(provider=model.provider()), images(1, 200))
    gate.reached()
    hurried = site.agent("Hurried", provider=model.provider(), max_duration=3)
    waiting = start_in_line(site, hurried, images(1, 200))
    time.sleep(4)
    gate.open()
    assert waiting.wait(30).output == "Second."
    assert waiting.messages[-1].duration < 4


@pytest.mark.usefixtures("one_at_a_time")
def test_a_stopped_turn_leaves_the_line_whether_it_waits_or_hangs(site, model):
    gate = Gate()

    def configure_llm_middlewares(self, stack):
        stack.use(lambda turn, call_next: gate.wait())

    site.worker()
    hangs = site.agent("Hangs", configure_llm_middlewares=configure_llm_middlewares)
    hanging = site.start(hangs, images(1, 200))
    gate.reached()
    model.says("Seen.")
    agent = site.agent(provider=model.provider())
    stopped, last = (start_in_line(site, agent, [text, *images(1, 200)]) for text in "ab")

    site.commit(stopped.stop())
    until(lambda: len(site.runtime.file_semaphore._sizes) == 2)
    assert not model.requests
    site.commit(hanging.stop())
    assert last.wait(30).output == "Seen."
    gate.open()


def test_a_loops_files_are_read_once_and_no_tool_call_holds_them(site, reads):
    first, second = images(2, 200)
    site.tools.tool(lambda: second, name="scan")
    script(agent := site.agent(), call("scan"), call("scan"), "Seen.")
    loop = site.start(agent, [first])
    site.finish(site.claim())
    tool_step = site.claim()
    assert not tool_step.claim.history.files
    assert all(type(entry.message.content) is str for entry in tool_step.claim.history.entries)
    site.finish(tool_step)
    run_jobs()
    assert (loop.output, reads) == ("Seen.", [(loop.id, 1)] * 2)
