"""`flask solidloop resume` and `stop`."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from flask_solidloop.cli import bulk as commands
from flask_solidloop.cli.moment import parse_moment
from flask_solidloop.engine.api import bulk
from flask_solidloop.testing import call, run_jobs, script


def command(site, *words):
    return site.fresh(site.app.test_cli_runner().invoke(args=["solidloop", *words]))


def failed(site, agent):
    script(agent, httpx.Response(400))
    return site.run(agent)


def statuses(*loops):
    return [loop.status for loop in loops]


def test_resume_takes_the_loops_that_match_every_filter(site):
    support, other = site.agent(), site.agent("Digest")
    old, new, foreign = failed(site, support), failed(site, support), failed(site, other)
    site.sql("UPDATE solid_loop.loops SET finished_at = '2020-01-01' WHERE id = :id", id=old.id)
    words = "resume", "--agent", " support", "--reason", "Provider error, budget", "--since", "1h"

    assert "1  Support, failed: provider_error" in command(site, *words, "--dry-run").output
    assert new.status == "failed"
    assert "Resumed 1." in command(site, *words).output
    script(support, "Done.")
    run_jobs()
    assert statuses(old, new, foreign) == ["failed", "completed", "failed"]


def test_a_pause_by_request_and_a_failure_are_kept_unless_their_reason_is_named(site):
    broken, held = failed(site, agent := site.agent()), site.start(agent)
    site.commit(held.pause())
    assert "match: 1\n" in command(site, "resume", "--all", "--dry-run").output
    command(site, "resume", "--reason", "requested")
    assert statuses(broken, held) == ["failed", "queued"]
    command(site, "stop", "--all")
    assert statuses(broken, held) == ["failed", "stopped"]
    command(site, "stop", "--reason", "provider-error")
    assert broken.status == "stopped"


def test_a_locked_or_refusing_loop_does_not_stop_the_rest(site, monkeypatch):
    monkeypatch.setattr(bulk, "SECONDS_BETWEEN_TRIES", 0)
    monkeypatch.setattr(commands, "PROGRESS_EVERY", 2)
    agent = site.agent()
    locked, frozen, free = (failed(site, agent) for _ in range(3))
    site.commit(frozen.freeze())
    with site.runtime.engine.connect() as host:
        host.exec_driver_sql(f"SELECT FROM solid_loop.loops WHERE id = {locked.id} FOR UPDATE")
        result = command(site, "resume", "--all")
    assert (result.exit_code, statuses(locked, frozen, free)) == (1, ["failed", "failed", "queued"])
    assert f"loop {locked.id}: Another transaction keeps it locked." in result.output
    assert f"Loop {frozen.id} is frozen." in result.output
    assert "2 of 3" in result.output


def test_children_follow_their_parent_and_a_lost_agents_loops_can_be_stopped(site):
    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)
    script(child := site.agent("Clerk"), call("refund"))
    script(parent := site.agent(mcps=[child.as_tool("Ask.")]), call("clerk", task="Refund it."))
    loop = site.run(parent)
    del site.runtime.agents["Support"]
    result = command(site, "stop", "--agent", "Support", "--agent", "Clerk")
    assert (result.exit_code, statuses(loop, *loop.children)) == (0, ["stopped", "stopped"])
    assert "Stopped 1.\n1 had followed a parent" in result.output


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ([], "or pass --all"),
        (["--agent", ""], "There is no agent ''"),
        (["--agent", "Suport"], "Did you mean 'Support'?"),
        (["--reason", ""], "There is no reason ''"),
        (["--reason", "budgets"], "Did you mean 'budget'?"),
        (["--since", "2999-01-01"], "in the future"),
        *((["--since", t], "is not a time") for t in ("", "5", "1M", "1,5h", "01/02/2024", "-2h")),
    ],
)
def test_a_mistake_changes_nothing(site, words, advice):
    loop = site.start(site.agent())
    result = command(site, "stop", *words)
    assert (result.exit_code, loop.status) == (2, "queued")
    assert advice in result.output


@pytest.mark.parametrize(
    "typed", ["90m", "1h30m", "1.5 Hours ago", " 1\N{NO-BREAK SPACE}hr 30 min"]
)
def test_a_span_is_read_as_people_write_it(typed):
    before = datetime.now(UTC)
    assert before <= parse_moment(None, None, typed) + timedelta(minutes=90) <= datetime.now(UTC)


@pytest.mark.parametrize(
    "typed", ["2024-02-01t09:30z", "2024-02-01 09:30:00 UTC", "2024-02-01 10:30:00 +0100"]
)
def test_a_date_is_read_as_logs_write_it(typed):
    assert parse_moment(None, None, typed) == datetime(2024, 2, 1, 9, 30, tzinfo=UTC)
