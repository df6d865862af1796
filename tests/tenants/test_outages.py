"""A provider that is down for several loops is down for all."""

from collections import Counter

import httpx
import pytest

from flask_solidloop import Provider
from flask_solidloop.testing import run_jobs, script, skip_time

pytestmark = pytest.mark.usefixtures("still_clock")


class Providers:
    """Answers for every model. Those in `down` fail, as do the API keys there."""

    def __init__(self, agent, *down):
        self.down, self.requests, self.failure = set(down), Counter(), {"status_code": 503}
        self.script = script(agent, *[self.answer] * 1000)

    def answer(self, body):
        self.requests[body["model"]] += 1
        key = self.script.http_requests[-1].headers.get("authorization", "").removeprefix("Bearer ")
        is_down = self.down & {body["model"], key, body["messages"][0]["content"]}
        return httpx.Response(**self.failure) if is_down else "Done."


def pass_time(seconds, step=1):
    for _ in range(0, seconds, step):
        skip_time(step)
        run_jobs()


def start(site, agent, count, **options):
    loops = [agent.start("Hello", **options) for _ in range(count)]
    site.commit()
    run_jobs()
    return loops


def test_loops_wait_an_outage_out_with_few_probes_and_return_gradually(site):
    agent = site.agent()
    providers = Providers(agent, "test")
    loops = start(site, agent, 30)
    assert (providers.requests["test"], loops[-1].waiting_for) == (5, "provider")
    pass_time(40)
    assert {loop.waiting_for for loop in loops} == {"provider"}
    assert 15 < providers.requests["test"] <= 5 + 20
    providers.down.clear()
    pass_time(2)
    assert 0 < sum(loop.status == "completed" for loop in loops) < 15
    pass_time(5)
    assert {loop.output for loop in loops} == {"Done."}
    pass_time(3600, step=1800)
    assert site.sql("SELECT key FROM solid_loop.outages") == []


def test_with_a_fallback_a_new_turn_costs_no_request_until_a_probe_is_overdue(site):
    agent = site.agent(fallbacks=[Provider("spare")])
    providers = Providers(agent, "test")
    loops = start(site, agent, 20)
    pass_time(5)
    assert ({loop.output for loop in loops}, providers.requests["test"]) == ({"Done."}, 5)
    providers.down.clear()
    pass_time(20, step=20)
    start(site, agent, 3)
    assert providers.requests == {"test": 8, "spare": 20}


@pytest.mark.parametrize("returning", ["test", "spare"])
def test_with_both_down_loops_go_on_with_whichever_returns(site, returning):
    agent = site.agent(fallbacks=[Provider("spare")])
    providers = Providers(agent, "test", "spare")
    loops = start(site, agent, 12)
    pass_time(20, step=5)
    assert {loop.waiting_for for loop in loops} == {"provider"}
    providers.down.remove(returning)
    pass_time(60, step=5)
    assert {loop.output for loop in loops} == {"Done."}


def test_past_max_outage_a_loop_fails_and_can_be_resumed(site):
    agent = site.agent(max_outage=120)
    providers = Providers(agent, "test")
    loops = start(site, agent, 8)
    pass_time(150, step=30)
    assert {(loop.reason, "max_outage" in loop.error) for loop in loops} == {
        ("retries_exhausted", True)
    }
    site.commit(loops[0].resume())
    run_jobs()
    assert loops[0].waiting_for == "provider"
    providers.down.clear()
    pass_time(4)
    assert loops[0].output == "Done."


def test_one_tenants_key_affects_no_other(site):
    provider = property(lambda self: Provider("test", api_key=self.loop.tenant))
    agent = site.agent(provider=provider)
    Providers(agent, "key-of-a")
    waiting, served = (start(site, agent, 8, tenant=key) for key in ("key-of-a", "key-of-b"))
    assert (waiting[-1].waiting_for, {loop.output for loop in served}) == ("provider", {"Done."})
    assert "key-of-a" not in str(site.sql("SELECT * FROM solid_loop.outages"))


def test_a_429_with_retry_after_holds_back_the_other_loops(site):
    agent = site.agent()
    providers = Providers(agent, "test")
    providers.failure = {"status_code": 429, "headers": {"retry-after": "20"}}
    loops = start(site, agent, 3)
    providers.down.clear()
    pass_time(15, step=5)
    assert [loop.waiting_for for loop in loops] == ["retry", "provider", "provider"]
    assert providers.requests["test"] == 1
    pass_time(15, step=5)
    assert {loop.output for loop in loops} == {"Done."}


def test_loops_that_fail_among_healthy_ones_fail_alone(site):
    agent = site.agent()
    Providers(agent, "poison")
    poisoned = []
    for _ in range(4):
        poisoned.append(site.run(agent, "poison"))
        assert site.run(agent).output == "Done."
    pass_time(700, step=70)
    assert {loop.reason for loop in poisoned} == {"retries_exhausted"}
