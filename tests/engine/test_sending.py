"""A message that `send` has accepted is delivered, and on time."""

from datetime import timedelta

import pytest
import sqlalchemy as sa

from flask_solidloop.testing import run_jobs, script, skip_time
from tests.harness.site import said


@pytest.mark.parametrize("withdrawn_by", ["cancel", "stop"])
def test_a_withdrawn_messages_key_can_be_used_again(site, withdrawn_by):
    script(agent := site.agent(), "Hi.", "Noted.")
    loop = site.run(agent)
    first = loop.send("Remind me.", key="reminder", at=timedelta(days=1))
    site.commit(first.cancel() if withdrawn_by == "cancel" else loop.stop())
    site.commit(loop.send("Remind me now.", key="reminder"), loop.send("Twice.", key="reminder"))
    run_jobs()
    assert said(loop)[2:] == [("user", "Remind me now."), ("assistant", "Noted.")]


@pytest.mark.parametrize("job_is_lost", [False, True])
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_send_reaches_a_loop_that_changed_after_the_snapshot(make_site, level, job_is_lost):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": level})
    script(agent := site.agent(), "Hi.", "Noted.")
    loop = site.start(agent)
    assert loop.status == "queued"
    site.meanwhile(run_jobs).result()
    site.commit(site.note("the host's own"), loop.send("One more thing."))
    if job_is_lost:
        site.sql("DELETE FROM dramatiq.queue")
        assert len(site.reap_later()) == 1
    run_jobs()
    assert (loop.output, site.notes()) == ("Noted.", ["the host's own"])
    site.check()


def test_another_control_on_such_a_loop_says_what_to_do(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "REPEATABLE READ"})
    script(agent := site.agent(), "Hi.")
    loop = site.start(agent)
    assert loop.status == "queued"
    site.meanwhile(run_jobs).result()
    with pytest.raises(sa.exc.OperationalError, match=r"Roll back.*READ COMMITTED"):
        loop.freeze()


@pytest.mark.parametrize("days", range(30, 360, 60))
def test_a_span_of_time_ignores_daylight_saving(make_site, days):
    site = make_site(
        SQLALCHEMY_ENGINE_OPTIONS={"connect_args": {"options": "-c timezone=America/New_York"}}
    )
    site.start(site.agent(), at=timedelta(days=days))
    hours = """SELECT round(extract(epoch FROM due_at - now()) / 3600) FROM solid_loop.messages"""
    assert site.sql(hours) == [(24 * days,)]
    skip_time(timedelta(days=days))
    assert site.sql(hours) == [(0,)]
