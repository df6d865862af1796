"""Behind a real PgBouncer in transaction mode."""

import pytest
import sqlalchemy as sa

from flask_solidloop.engine.streaming import follow
from flask_solidloop.store import migrations
from flask_solidloop.testing import call, script, skip_time
from tests.harness.model import Gate
from tests.harness.waiting import until
from tests.install.test_upgrade import INDEX
from tests.operations.pgbouncer import UNPREPARED


@pytest.fixture
def behind(bouncer, make_site, solidloop_database):
    def make(*, direct=True, **config):
        config["direct_database_uri"] = solidloop_database if direct else None
        return make_site(
            SQLALCHEMY_DATABASE_URI=bouncer, SQLALCHEMY_ENGINE_OPTIONS=UNPREPARED, **config
        )

    return make


@pytest.mark.parametrize("direct", [True, False], ids=["listening", "polling"])
def test_loops_complete_and_each_tool_writes_once(behind, model, direct):
    site = behind(direct=direct, reap_interval=0.2)
    site.tools.tool(lambda text: site.note(text), name="note")

    def rule(body):
        name, turn = body["messages"][0]["content"], len(body["messages"]) // 3
        return [call("note", text=f"{name} {turn}{side}") for side in "ab"] if turn < 2 else "Done."

    model.rule = rule
    agent = site.agent(provider=model.provider())
    site.worker(threads=6)
    loops = [site.start(agent, name) for name in "uvwxyz"]
    assert [loop.wait(60).output for loop in loops] == ["Done."] * 6
    assert site.notes() == [f"{name} {t}{side}" for name in "uvwxyz" for t in "01" for side in "ab"]
    site.check()


def test_text_is_pushed_to_a_viewer_while_the_model_writes(behind, model, monkeypatch):
    monkeypatch.setattr(follow, "LONGEST_SILENCE", 3600)  # So only a notice can bring it.
    site, first, second = behind(), Gate(), Gate()
    model.says(["One,", first, " two,", second, " three."])
    site.worker()
    texts, gates = [], [second, first]
    for update in site.start(site.agent(provider=model.provider())).stream(include="text"):
        if update.event == "text":
            texts.append(update.data["text"])
            if gates:
                gates.pop().open()
    assert texts == ["One,", " two,", " three."]


def test_a_tool_that_times_out_in_a_statement_lets_go_of_its_locks(behind):
    site = behind()

    @site.tools.tool(timeout=0.5)
    def hang() -> None:
        site.note("lost")
        site.db.session.execute(sa.select(sa.func.pg_sleep(3600)))

    script(agent := site.agent(), call("hang"), "It hung.")
    site.worker()
    loop = site.start(agent).wait(30)
    assert (loop.output, loop.tool_calls[0].is_error) == ("It hung.", True)
    until(lambda: not site.sql("SELECT 1 FROM pg_locks WHERE relation = 'note'::regclass"))
    assert site.notes() == []


def test_a_dead_workers_turn_is_reclaimed_and_old_loops_are_pruned(behind):
    site = behind(loop_retention=60, reap_interval=0.1)
    script(agent := site.agent(), "Done.")
    loop = site.start(agent)
    site.claim()
    skip_time(30)
    site.worker()
    assert loop.wait(30).output == "Done."
    site.sql("UPDATE solid_loop.loops SET finished_at = finished_at - interval '1 hour'")
    site.until(lambda: site.solidloop.prune() and not site.sql("SELECT 1 FROM solid_loop.loops"))


def test_an_upgrade_builds_its_index_and_leaves_no_lock(behind, release):
    site = behind()
    site.sql("DROP SCHEMA solid_loop, dramatiq CASCADE")
    release(INDEX)
    assert migrations.upgrade(site.runtime.engine)[-1] == "9000"
    here = "database = (SELECT oid FROM pg_database WHERE datname = current_database())"
    assert site.sql(f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND {here}") == []
