"""Viewers get a share of the web process, and each still gets everything."""

from contextlib import ExitStack

import httpx
import pytest

from flask_solidloop import Loop
from flask_solidloop.store.queries import progress
from flask_solidloop.testing import call, run_jobs, script
from flask_solidloop.web import sse, viewer_limits
from flask_solidloop.web.viewer_limits import LONGEST_POLL_DELAY, ViewerLimits
from tests.benchmarks import viewers
from tests.harness.model import Gate
from tests.harness.waiting import until
from tests.live.deployment import Deployment
from tests.live.events import Poller, names, pairs, parse, texts
from tests.live.test_stream import serving


def drain(site, viewer):
    until(lambda: "end" in names(viewer.poll(site)))
    return viewer.events[:-1]


@pytest.mark.parametrize(("threads", "streams"), [(1, 0), (2, 0), (8, 4), (50, 25), (999, 200)])
def test_streams_take_half_of_the_threads_at_most(threads, streams):
    limits = ViewerLimits(200, threads)
    for _ in range(2):
        with ExitStack() as held:
            assert sum(held.enter_context(limits.open_stream()) for _ in range(300)) == streams


def test_a_crowd_is_told_to_poll_less_often():
    limits = ViewerLimits(200, 2)
    delays = [limits.poll_delay(0.02) for _ in range(5000)]
    assert (delays[0], delays[-1]) == (0, LONGEST_POLL_DELAY)


def test_a_process_that_has_read_too_much_tells_viewers_to_come_back(site, monkeypatch):
    script(agent := serving(site).agent(), "First.", "Second.")
    loop = site.run(agent)
    viewer, limits = Poller(f"/{loop.id}"), ViewerLimits.of(site.runtime, {})
    limits.count_read(60)
    assert limits.may_read()
    assert texts(viewer.poll(site)) == ["First."]
    site.commit(loop.send("Two?"))
    run_jobs()
    with monkeypatch.context() as patched:
        patched.setattr(viewer_limits, "READ_SHARE", 0)
        limits.count_read(60), limits.count_read(60)
        answer = parse(viewer.request(site).text)[0]
    assert (answer.data, answer.id, answer.retry >= sse.POLLING) == ("", viewer.last_id, True)
    viewer.poll(site)
    assert texts(viewer.events) == ["First.", "Second."]


def test_a_large_reply_waits_for_a_slot_and_a_small_one_does_not(site):
    script(agent := serving(site).agent(), "x" * 100_000, "Short.")
    large, small = (Poller(f"/{site.run(agent).id}") for _ in range(2))
    with ViewerLimits.of(site.runtime, {}).large_write():
        assert (large.poll(site), large.retry >= sse.POLLING) == ([], True)
        assert texts(small.poll(site)) == ["Short."]
    assert texts(large.poll(site)) == ["x" * 100_000]


@pytest.mark.parametrize("page", [1, 700])
def test_a_history_is_the_same_in_pages_as_whole(site, monkeypatch, page):
    site.tools.tool(lambda: "42", name="look")
    agent, turn = serving(site).agent(), ["Looking.", call("look"), call("look")]
    script(agent, turn, "First.", "Second.", turn, turn, "Third.")
    loop = site.run(agent)
    for question in "Two?", "Three?":
        site.commit(loop.send(question))
        run_jobs()
    whole = pairs(loop.stream(include=["text", "user", "tools", "status"]))
    for module, name in (sse, "SMALL_PAGE"), (sse, "LARGE_PAGE"), (progress, "LARGE_PAGE"):
        monkeypatch.setattr(module, name, page - (name == "SMALL_PAGE"))
    viewer = Poller(f"/{loop.id}?include=text&include=user&include=tools&include=status")
    assert "end" not in names(viewer.poll(site))
    assert drain(site, viewer) == whole


def test_much_live_text_comes_in_pages_and_each_character_once(site, model):
    text, gate = "".join(f"{number} " for number in range(100_000)), Gate()
    model.says([text, gate, "end"])
    serving(site).worker()
    loop = site.start(site.agent(provider=model.provider()))
    viewer = Poller(f"/{loop.id}")
    assert 0 < len(until(lambda: texts(viewer.poll(site)))[0]) < len(text)
    until(lambda: viewer.poll(site) is None or texts(viewer.events) == [text])
    gate.open()
    loop.wait(30)
    with ViewerLimits.of(site.runtime, {}).large_write():
        viewer.poll(site)
    assert texts(drain(site, viewer)) == [f"{text}end"]
    assert "reset" not in names(viewer.events)


@pytest.mark.slow
def test_gunicorn_tells_its_threads_so_four_of_eight_stay_open(site, tmp_path):
    loop_id = site.start(site.agent()).id
    with Deployment(site.url, tmp_path) as deployment:
        url = f"{deployment.web(threads=8)}/chats/{loop_id}/stream"
        streams = [deployment.enter_context(httpx.stream("GET", url, timeout=60)) for _ in range(4)]
        assert "event: end" not in httpx.get(url).text  # The fifth polls.
        site.elsewhere(loop_id, Loop.pause)
        assert all(b"event: end" in stream.read() for stream in streams)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [2, 8, 50])
def test_gunicorn_serves_pages_beside_viewers_that_never_read(make_site, threads):
    """`measure` fails if a page gets no answer, or if a viewer who reads misses any text."""
    figures = viewers.measure(make_site(), threads, viewers=200, per_second=50)
    assert figures.added_megabytes < 300  # The unread replies add up to 600.
