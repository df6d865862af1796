"""Requests are stored as differences, and must read the same after older ones have gone."""

import json
import random
from dataclasses import replace

import pytest
import sqlalchemy as sa

from flask_solidloop import Event, Image
from flask_solidloop.redaction import WireRecord
from flask_solidloop.store.queries import events, expiry
from flask_solidloop.store.queries.batch import Batch, resolved
from flask_solidloop.store.states import EventKind
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate

HOUR = 3600


@pytest.fixture
def site(make_site):
    site = make_site(event_retention=HOUR)
    yield site
    site.check()


def requests(site):
    rows = sa.select(Event).filter_by(kind="model").order_by(Event.id)
    return {event.id: event.request for event in site.fresh(site.db).session.scalars(rows)}


def age(site, ids):
    older = "UPDATE solid_loop.events SET created_at = created_at - interval '1 day'"
    site.sql(f"{older} WHERE id = ANY(:ids)", ids=list(ids))


def chat(site, loop, *texts):
    for text in texts:
        site.commit(loop.send(text))
        run_jobs()


def log(site, loop, bodies):
    """As turns would, but faster. Returns what the last one is stored as."""
    base = None
    with site.runtime.engine.begin() as connection:
        for body in bodies:
            record = WireRecord("POST", "http://model.test", body)
            with Batch(connection) as batch:
                base = events.log(batch, EventKind.MODEL, record, {"loop_id": loop.id}, base=base)
    return replace(base, event_id=resolved(base.event_id))


@pytest.mark.parametrize("seed", range(2))
def test_whichever_go_the_rest_read_the_same(site, monkeypatch, seed):
    monkeypatch.setattr(expiry.ExpiredEvents, "page_size", 2)
    monkeypatch.setattr(expiry, "MAX_EVENTS_AT_ONCE", 3)
    chance, agent = random.Random(seed), site.agent()
    script(agent, *["Noted."] * 14)
    loops = [site.run(agent, ["Look.", Image(chance.randbytes(300), "image/png")]) for _ in "ab"]
    for number in range(12):
        chat(site, chance.choice(loops), f"Grüße {number}")
    expected = requests(site)
    while expected:
        gone = chance.sample(sorted(expected), min(5, len(expected)))
        age(site, gone)
        assert site.solidloop.prune(dry_run=True).events == len(gone)
        assert site.solidloop.prune().events == len(gone)
        expected = {key: body for key, body in expected.items() if key not in gone}
        assert requests(site) == expected


def test_a_turn_in_flight_outlives_the_request_that_it_builds_on(site, model):
    @site.tools.tool
    def look() -> str:
        return "Seen."

    model.says(call("look"), [gate := Gate(), call("look")], "Done.")
    loop = site.start(site.agent(provider=model.provider()))
    running = site.meanwhile(run_jobs)
    gate.reached()
    age(site, requests(site))
    assert site.solidloop.prune().events == 1
    gate.open()
    running.result(30)
    assert site.fresh(loop).output == "Done."
    assert [json.loads(body) for body in requests(site).values()] == model.requests[1:]


def test_the_events_of_a_locked_loop_wait_for_the_next_run(site):
    script(agent := site.agent(mcps=[]), "One.", "Two.")
    locked, _ = site.run(agent), site.run(agent)
    skip_time(2 * HOUR)
    locked.update_state(seen=True)
    assert site.meanwhile(site.solidloop.prune).result(30).events == 1
    site.commit()
    assert site.solidloop.prune().events == 1


def test_a_frozen_loop_and_its_children_keep_their_wire_log(site):
    child = site.agent("Child")
    script(parent := site.agent(mcps=[child.as_tool("Help.")]), call("child", task="Go."), "Done.")
    script(child, "Helped.")
    loop = site.run(parent)
    site.commit(loop.freeze())
    skip_time(2 * HOUR)
    assert site.solidloop.prune().events == 0
    site.commit(loop.unfreeze())
    site.solidloop.prune()
    assert (requests(site), loop.output) == ({}, "Done.")


def test_an_event_that_the_host_holds_stays_readable(site):
    site.sql("CREATE TABLE evidence (event_id bigint REFERENCES solid_loop.events)")
    script(agent := site.agent(mcps=[]), *["Noted."] * 4)
    chat(site, site.run(agent), "Two.", "Three.", "Four.")
    held, body = list(requests(site).items())[2]
    site.sql("INSERT INTO evidence VALUES (:id)", id=held)
    skip_time(2 * HOUR)
    assert site.solidloop.prune().held == {f"event {held}": "evidence"}
    assert requests(site) == {held: body}


@pytest.mark.parametrize("period", [2000, 200], ids=["it only grows", "it is compacted"])
def test_reading_costs_by_the_request_and_storing_by_the_turn(site, period):
    def body(turn):
        said = (b"<%d %s>" % (n, b"word " * 20) for n in range(turn - turn % period, turn + 1))
        return b'{"messages": [%s], "tools": []}' % b"".join(said)

    last = log(site, site.start(site.agent()), map(body, range(2000)))
    connection = site.db.session.connection()
    assert events.read_request(connection, last.event_id) == last
    assert (last.body, last.weight < 4 * len(last.body) + 110_000) == (body(1999), True)
    [(stored,)] = site.sql("SELECT sum(length(request_change)) FROM solid_loop.events")
    assert stored < 2000 * 500


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_long_result_is_stored_once_and_logged_exactly(site, is_edited):
    text = 'Résultat "long"\n' * 100
    site.tools.tool(lambda n=0: text, name="look", requires_approval=is_edited)
    agent = site.agent()
    model = script(agent, [call("look"), call("look")], call("look"), "Done.")
    loop = site.run(agent)
    while loop.pending_approvals:
        site.commit(loop.pending_approvals[0].approve(arguments={"n": 1}))
        run_jobs()
    requests = [each.request.encode() for each in loop.events if each.kind == "model"]
    assert requests == [each.content for each in model.http_requests]
    replies = [json.loads(each.response) for each in loop.events if each.tool_call_id]
    assert [each["result"]["content"][0]["text"] for each in replies] == [text] * 3
    bodies = site.sql("SELECT request_change || response_body FROM solid_loop.events")
    assert sum(b"sultat" in body for (body,) in bodies) == 3 * is_edited
