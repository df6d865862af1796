"""Deaths count against the step that causes them. tests/jobs/test_fleet.py has real ones."""

import pytest

from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die
from tests.harness.waiting import until

DEATHS = 7  # Two as a bystander, and five as the only suspect.


def die_repeatedly(site):
    for _ in range(DEATHS):
        skip_time(60)
        site.run_until_death()
        site.reap_later()


def test_a_turn_that_keeps_killing_its_worker_fails_its_loop(site):
    script(agent := site.agent(), *[die] * DEATHS, "Done.")
    loop = site.start(agent)
    die_repeatedly(site)
    assert (loop.status, loop.reason) == ("failed", "crashed")
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Done."


def test_such_a_call_gets_an_error_and_its_loop_goes_on(site):
    site.tools.tool(lambda: die(), name="act", if_interrupted="retry")
    script(agent := site.agent(), call("act"), "Sorry.")
    loop = site.start(agent)
    die_repeatedly(site)
    run_jobs()
    [made] = loop.tool_calls
    assert (loop.output, made.attempts, made.is_error) == ("Sorry.", DEATHS, True)
    assert "crashed its worker" in made.result


@pytest.mark.parametrize(("deaths", "at_once"), [(1, 3), (2, 1)])
def test_a_worker_runs_one_suspect_at_a_time_beside_other_steps(site, model, deaths, at_once):
    agent, gate = site.agent(provider=model.provider()), Gate()
    model.rule = lambda body: [gate, "Hi."] if body["messages"][0]["content"] == "Hello" else "Ok."
    loops = [site.start(agent) for _ in range(3)]
    site.sql("UPDATE solid_loop.loops SET reclaims = :deaths", deaths=deaths)
    site.worker()
    assert site.start(agent, "Other").wait(30).output == "Ok."
    until(lambda: len(model.requests) >= at_once + 1)
    assert [site.fresh(loop).status for loop in loops].count("running") == at_once
    gate.open()
    assert [loop.wait(30).output for loop in loops] == ["Hi."] * 3


def test_nothing_new_starts_beside_the_try_that_may_convict(site, model):
    agent, gate = site.agent(provider=model.provider()), Gate()
    model.says([gate, "Hi."], "Ok.")
    site.start(agent)
    site.sql("UPDATE solid_loop.loops SET reclaims = :deaths", deaths=DEATHS - 1)
    worker = site.worker()
    gate.reached()
    other = site.start(agent)
    assert (worker._broker.free_threads < 0, len(site.jobs())) == (True, 1)
    gate.open()
    assert other.wait(30).output == "Ok."
