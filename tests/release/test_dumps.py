"""This release opens the database of each earlier one, and continues every loop in it."""

import json
import re
from datetime import timedelta

import psycopg
import pytest
import sqlalchemy as sa

from flask_solidloop import Budget, Loop, LoopStatus, WaitingFor
from flask_solidloop.store import migrations
from flask_solidloop.testing import run_jobs, skip_time
from flask_solidloop.testing.postgres import temporary_database
from tests.harness.site import Site
from tests.install.test_upgrade import CATALOGUE
from tests.release.scene import DUMPS, Scene, Verdict, reading

FIRST = DUMPS / "0001.sql"

# What a person or the host has to do. All other loops go on by themselves.
NUDGES = {
    "interrupted": lambda loop: loop.tool_calls[0].retry(),
    "approval": lambda loop: loop.pending_approvals[0].approve(),
    "deferred": lambda loop: loop.tool_calls[0].complete("Booked."),
    "child": lambda loop: loop.tool_calls[0].complete("Booked."),
    "failed": Loop.resume,
    "paused": Loop.resume,
    "forked": Loop.resume,
    "over budget": lambda loop: loop.resume(budget=Budget(tokens=10**9)),
    "frozen": lambda loop: (loop.unfreeze(), loop.send("Again.")),
    "typed output": lambda loop: loop.send("Judge again."),
    **dict.fromkeys(
        ["completed", "stopped", "compacted", "attachments"], lambda loop: loop.send("Again.")
    ),
}


@pytest.fixture(params=sorted(DUMPS.glob("*.sql")), ids=lambda path: path.stem)
def dump(request):
    return request.param


@pytest.fixture
def known(dump):
    return json.loads(dump.with_suffix(".json").read_text())


@pytest.fixture
def scene(dump, solidloop_postgres):
    """The dump, upgraded, with its clock as it stood."""
    with temporary_database(solidloop_postgres) as url:
        with psycopg.connect(url.replace("+psycopg", "")) as connection:
            connection.execute(dump.read_text())
        # On a server that has just started, the reaper gives workers one lease to come back.
        with Site(url, lease_seconds=0.01) as site:
            migrations.upgrade(site.runtime.engine)
            skip_time(site.sql("SELECT max(updated_at) - now() FROM solid_loop.loops")[0][0])
            yield Scene(site)
            site.check()


def test_the_first_has_loops_in_every_state():
    loops = json.loads(FIRST.with_suffix(".json").read_text())["reading"]["loops"]
    assert {loop["status"] for loop in loops} == set(LoopStatus)
    assert {loop["waiting_for"] for loop in loops} == {None, *WaitingFor} - {
        "answer",
        "authorization",
        "limit",
        "provider",
    }
    assert set(NUDGES) < {loop["title"] for loop in loops}


def test_this_revision_has_one():
    assert (DUMPS / f"{migrations.head()}.sql").exists(), "Run python -m tests.release.dump"


def test_it_holds_no_path(dump):
    sql = dump.read_text()
    bodies = [bytes.fromhex(digits).decode("latin-1") for digits in re.findall(r"'\\x(\w+)'", sql)]
    assert not re.findall(r"/(?:home|root|tmp|usr|work|Users)/|\.py\b", sql + "".join(bodies))


def test_once_upgraded_it_has_the_schema_of_a_new_database(scene, solidloop_database):
    def catalogue(url):
        """Restoring a constraint moves its casts and brackets."""
        with psycopg.connect(url.replace("+psycopg", "")) as connection:
            lines = [line for (line,) in connection.execute(CATALOGUE)]
        return {re.sub(r"::(character varying|text)(\[\])?|[()]", "", line) for line in lines}

    assert catalogue(scene.site.url) == catalogue(solidloop_database)


def test_all_reads_as_it_did(scene, known):
    assert reading(scene.site) == known["reading"]
    admin = scene.site.app.test_client()
    for loop in known["reading"]["loops"]:
        assert loop["title"] in admin.get(f"/solidloop/loops/{loop['id']}").text
    scene.client.headers = known["client_headers"]
    assert scene.client.legacy("ping").json["result"] == {}


def test_every_loop_goes_on_to_its_end(scene):
    site = scene.site
    loops = {loop.title: loop for loop in site.db.session.scalars(sa.select(Loop))}
    sent = {title: loop_requests(loop) for title, loop in loops.items()}

    run_jobs()
    assert [loops[title].output for title in ("queued", "tool job")] == ["Done.", "Done."]
    assert "hook job: stopped" in site.notes()
    assert len(loops["future message"].pending_messages) == 1
    assert len(site.reap_later()) == 2
    for title, nudge in NUDGES.items():
        site.commit(nudge(loops[title]))
    skip_time(timedelta(days=7))
    run_jobs()

    assert {title: loop.output for title, loop in loops.items()} == dict.fromkeys(
        loops, "Done."
    ) | {"typed output": Verdict(is_fine=True), "hook job": None}
    assert not any(loop.pending_messages for loop in loops.values())
    calls = [made for loop in loops.values() for made in loop.tool_calls]
    acted = [f"{made.name} {made.idempotency_key}" for made in calls if made.result == "Acted."]
    assert sorted(acted) == [note for note in site.notes() if ":" not in note]
    assert [loops[title].tool_calls[0].attempts for title in ("claimed tool", "completed")] == [
        2,
        1,
    ]

    # The provider's prompt cache outlasts the upgrade.
    for title in "approval", "children", "completed", "over budget":
        before, after = sent[title][-1], loop_requests(loops[title])[-1]
        assert len(after["messages"]) > len(before["messages"])
        assert after | {"messages": after["messages"][: len(before["messages"])]} == before
    assert "A summary." in json.dumps(loop_requests(loops["compacted"])[len(sent["compacted"])])
    last = json.dumps(loop_requests(loops["attachments"])[-1])
    assert all(word in last for word in ("image/png", "application/pdf", '"signature"'))


def loop_requests(loop):
    return [json.loads(event.request) for event in loop.events if event.kind == "model"]
