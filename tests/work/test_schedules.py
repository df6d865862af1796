"""`Agent.schedule`."""

from datetime import UTC, datetime, timedelta

import pytest

from flask_solidloop import ConfigurationError, Loop
from flask_solidloop.engine.maintenance import scheduler
from flask_solidloop.testing import run_jobs, script, skip_time


def loops(site):
    return site.db.session.query(Loop).order_by(Loop.id).all()


def test_only_the_latest_missed_tick_runs_and_a_pause_or_a_delete_changes_nothing(site):
    agent = site.agent()
    agent.schedule(" 0  3 1 1 * ", "Reconcile.", tz="Europe/Oslo", name="yearly")
    run_jobs()
    assert loops(site) == []
    script(agent, "Done.", "Done.")
    for _ in range(2):
        skip_time(timedelta(days=1500))
        run_jobs()
        [loop] = loops(site)
        assert (loop.title, loop.output) == ("yearly", "Done.")
        site.commit(loop.delete())
        run_jobs()
        assert loops(site) == []


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        ("2027-03-27", "30 2 * * *", ["27 01:30", "28 01:00", "29 00:30"]),
        ("2027-10-30", "30 2 * * *", ["30 00:30", "31 00:30", "01 01:30"]),
        ("2027-10-31", "30 * 31 10 *", [f"31 {hour:02}:30" for hour in range(23)]),
    ],
)
def test_three_workers_start_one_loop_a_tick_as_summer_time_changes(
    site, monkeypatch, day, cron, expected
):
    agent = site.agent()
    agent.schedule(cron, "Go.", tz="Europe/Oslo")
    [due] = scheduler.all_schedules(site.runtime)
    now, started = datetime.fromisoformat(day).replace(tzinfo=UTC), []
    monkeypatch.setattr(scheduler, "clock", lambda connection: now)
    for _ in range(2 * (72 if "* * *" in cron else 24)):
        passes = [site.meanwhile(scheduler.start_if_due, site.runtime, *due) for _ in range(3)]
        for each in passes:
            each.result()
        started += [f"{now:%d %H:%M}"] * (len(loops(site)) - len(started))
        now += timedelta(minutes=30)
    assert started == expected


@pytest.mark.parametrize(
    ("cron", "options", "advice"),
    [
        ("0 25 * * *", {}, "bad hour"),
        ("@daily", {}, "0 3 \\* \\* \\*"),
        ("0 0 30 2 *", {}, "bad day-of-month"),
        ("", {}, "wrong number of fields"),
        ("0 3 * * *", {"tz": "Oslo"}, "Europe/Oslo"),
        ("0 4 * * *", {}, "Give this one a name="),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_written(site, cron, options, advice):
    agent = site.agent()
    agent.schedule("0 4 * * *", "Other.")
    with pytest.raises(ConfigurationError, match=advice):
        agent.schedule(cron, "Go.", **options)
