"""Retention: what goes, and what is spared."""

import re
from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop import Loop, bearer_token
from flask_solidloop.engine.maintenance import retention
from flask_solidloop.store.queries.expiry import ExpiredLoops
from flask_solidloop.store.queries.pruning import PRUNE_LOCK
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.waiting import until
from tests.mcp.host import SECRET, Caller

DAY = 86_400


@pytest.fixture
def site(make_site):
    site = make_site(loop_retention=timedelta(days=30), mcp_inbound_session_retention=DAY)
    yield site
    site.check()


def remaining(site):
    return [loop_id for (loop_id,) in site.sql("SELECT id FROM solid_loop.loops ORDER BY id")]


def finished(site, count=1, **settings):
    agent = site.agent(**settings)
    script(agent, *["Done."] * count)
    return [site.run(agent).id for _ in range(count)]


def family(site):
    child = site.agent("Child")
    parent = site.agent("Parent", mcps=[child.as_tool("Help.")])
    script(parent, call("child", task="Go."), "Done.")
    script(child, "Helped.")
    return site.run(parent)


def command(site, *options):
    result = site.app.test_cli_runner().invoke(args=["solidloop", "prune", *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_ended_loops_go_with_all_they_stored_once_they_are_old(site, monkeypatch):
    monkeypatch.setattr(ExpiredLoops, "page_size", 2)
    agent = site.agent("Failing", provider=property(lambda self: None))
    failed, stopped = site.run(agent), site.start(agent)
    site.commit(stopped.stop())
    assert (failed.status, family(site).status) == ("failed", "completed")
    finished(site, 2)
    skip_time(29 * DAY)
    assert site.solidloop.prune().total == 0
    skip_time(2 * DAY)
    recent = finished(site)
    assert site.solidloop.prune(dry_run=True).loops == 5
    assert len(remaining(site)) == 7
    assert (site.solidloop.prune().loops, remaining(site)) == (5, recent)
    for table in "messages", "events", "mcp_sessions":
        assert site.sql(f"SELECT DISTINCT loop_id FROM solid_loop.{table}") == [tuple(recent)]


def test_loops_that_are_not_over_stay(site):
    @site.tools.tool(requires_approval=True)
    def refund() -> str: ...

    agent = site.agent()
    script(agent, call("refund"), "Done.", "Done.")
    _waiting, frozen, expecting = site.run(agent), site.run(agent), site.run(agent)
    site.commit(frozen.freeze(), expecting.send("Later.", at=timedelta(days=90)))
    _queued, paused = site.start(agent), site.start(agent)
    site.commit(paused.pause())
    skip_time(60 * DAY)
    assert (site.solidloop.prune().loops, len(remaining(site))) == (0, 5)
    site.commit(frozen.unfreeze(), expecting.pending_messages[0].cancel())
    assert site.solidloop.prune().loops == 2


@pytest.mark.parametrize(
    "keep",
    [Loop.freeze, lambda it: it.send("Now."), lambda it: it.send("Later.", at=timedelta(days=90))],
    ids=["frozen", "live", "a message to come"],
)
@pytest.mark.parametrize("member", ["parent", "child"])
def test_one_member_keeps_its_whole_family(site, keep, member):
    parent = family(site)
    site.commit(keep(parent if member == "parent" else parent.children[0]))
    skip_time(60 * DAY)
    assert (site.solidloop.prune().loops, len(remaining(site))) == (0, 2)


def test_a_family_is_as_old_as_its_last_activity(site):
    child = family(site).children[0]
    skip_time(60 * DAY)
    script(site.runtime.agents["Child"], "Again.")
    site.commit(child.send("More."))
    run_jobs()
    assert (child.status, site.solidloop.prune().loops) == ("completed", 0)


def test_a_hook_that_is_owed_keeps_its_loop_until_it_is_given_up(site):
    finished(site, on_finished=lambda self: 1 / 0)
    skip_time(60 * DAY)
    assert site.solidloop.prune().loops == 0
    while run_jobs():
        skip_time(DAY)
    assert site.solidloop.prune().loops == 1


def test_a_loop_that_is_being_reopened_is_neither_waited_for_nor_taken(site):
    reopened, _ = finished(site, 2)
    skip_time(60 * DAY)
    site.db.session.get(Loop, reopened).send("More.")
    assert site.meanwhile(site.solidloop.prune).result(30).loops == 1
    site.commit()
    assert remaining(site) == [reopened]


@pytest.mark.parametrize("rule", ["", "ON DELETE RESTRICT", "DEFERRABLE INITIALLY DEFERRED"])
def test_a_foreign_key_keeps_its_loop_and_the_rest_go(site, rule):
    site.sql(f"CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops {rule})")
    parent = family(site)
    kept, others = [parent.id, parent.children[0].id], finished(site, 4)
    site.sql("INSERT INTO ticket VALUES (:a), (:b)", a=kept[1], b=others[2])
    skip_time(60 * DAY)
    said = command(site)
    assert f"Kept loop {others[2]}: a row of ticket refers to it." in said
    assert "Deleted 0 events, 0 inbound MCP sessions and 3 loops." in said
    assert remaining(site) == [*kept, others[2]]
    assert site.solidloop.prune().held == {f"loop {n}": "ticket" for n in (kept[0], others[2])}


def test_a_cascade_into_a_locked_row_of_the_host_is_left_for_next_time(site):
    site.sql("CREATE TABLE ticket (loop_id bigint REFERENCES solid_loop.loops ON DELETE CASCADE)")
    busy, _ = finished(site, 2)
    site.sql("INSERT INTO ticket VALUES (:id)", id=busy)
    skip_time(60 * DAY)
    site.db.session.execute(sa.text("SELECT FROM ticket FOR UPDATE"))
    assert site.meanwhile(site.solidloop.prune).result(30).loops == 1
    site.commit()
    assert site.solidloop.prune().loops == 1


def test_idle_inbound_sessions_go_with_their_events(site):
    site.app.register_blueprint(site.tools.blueprint(auth=bearer_token(SECRET)), url_prefix="/mcp")
    idle, busy = (Caller(site.app.test_client(), "/mcp", SECRET) for _ in range(2))
    idle.initialize(), busy.initialize()
    skip_time(2 * DAY)
    busy.legacy("ping")
    assert site.solidloop.prune().mcp_inbound_sessions == 1
    assert site.sql("SELECT count(*) FROM solid_loop.events") == [(2,)]
    assert [caller.legacy("ping").status_code for caller in (idle, busy)] == [404, 200]


def test_a_dry_run_deletes_nothing(site):
    loops = finished(site)
    skip_time(60 * DAY)
    assert "Would delete 0 events, 0 inbound MCP sessions and 1 loop," in command(site, "--dry-run")
    assert remaining(site) == loops


def test_a_terminal_sees_a_bar_fill_up(site, monkeypatch):
    monkeypatch.setattr(ExpiredLoops, "page_size", 1)
    monkeypatch.setattr("click._termui_impl.isatty", lambda stream: True)
    finished(site, 2)
    skip_time(60 * DAY)
    result = site.app.test_cli_runner().invoke(args=["solidloop", "prune"])
    assert re.findall(r"\d+%", result.stderr) == ["0%", "50%", "100%"]
    assert result.stdout == "Deleted 0 events, 0 inbound MCP sessions and 2 loops.\n"


def test_all_is_kept_by_default(make_site):
    loops = finished(site := make_site())
    skip_time(3650 * DAY)
    assert "All is kept. To prune, set SOLIDLOOP_EVENT_RETENTION" in command(site)
    assert (site.solidloop.prune().total, remaining(site)) == (0, loops)


def test_a_retention_of_ages_is_no_error(make_site):
    assert make_site(event_retention=timedelta.max).solidloop.prune().total == 0


def test_workers_prune_on_a_timer(make_site):
    site = make_site(loop_retention=0.2)
    site.worker()
    script(agent := site.agent(), "Done.")
    site.start(agent)
    until(lambda: remaining(site) == [])


def test_a_worker_gives_way_to_one_that_is_pruning(site):
    finished(site)
    skip_time(60 * DAY)
    site.db.session.execute(sa.select(sa.func.pg_advisory_xact_lock(PRUNE_LOCK)))
    assert list(retention.batches(site.runtime, retention.Pruned(), give_way=True)) == []
    site.commit()
    assert list(retention.batches(site.runtime, retention.Pruned(), give_way=True)) == [1]
