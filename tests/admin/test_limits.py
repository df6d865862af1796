"""What the admin and the doctor tell of limits and of providers that are down."""

import httpx

from flask_solidloop import Limit, Price, Provider, Reply, Usage
from flask_solidloop.admin.views import limits
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.operations.test_doctor import doctor
from tests.tenants.test_outages import Providers, pass_time, start


def test_the_page_has_each_cap_with_what_is_used_and_who_waits(site, admin):
    assert "No step has named a limit" in admin.page("/limits").text
    provider = Provider("test", base_url="http://model.test/v1", price=Price(input=1000, output=0))
    caps = [Limit("<b>rate", requests=1, tokens=90_000, per=60), Limit("bill", cost=9, per="month")]
    agent = site.agent(provider=provider, limits=caps)
    script(agent, Reply("Done.", usage=Usage(500, 20)))
    _, waiting, paused, _ = start(site, agent, 4)
    site.commit(paused.pause())

    text = admin.page("/limits").text
    assert "<b>rate requests per 60 s 1 1 0 2 tokens per 60 s 90,000 520 0" in text
    assert "bill cost per month $9.00 $0.50 $0.00 0" in text.partition("rate")[2]
    assert "rate" not in admin.page("/limits", search="BIL").text
    assert "waits for room in the limit <b>rate." in admin.page(f"/loops/{waiting.id}").text


def test_a_request_under_way_is_reserved_and_not_yet_used(site, admin, model):
    model.says([gate := Gate(), "Done."])
    caps = [Limit("seats", concurrent=3, requests=10, per="day")]
    loop = site.start(site.agent(provider=model.provider(), limits=caps))
    site.worker()
    gate.reached()
    assert (
        "seats concurrent 3 1 \N{EN DASH} 0 requests per day 10 0 1" in admin.page("/limits").text
    )
    gate.open()
    site.until(lambda: loop.status == "completed")
    assert "concurrent 3 0 \N{EN DASH} 0 requests per day 10 1 0" in admin.page("/limits").text


def test_a_loop_names_the_limit_of_its_tool_and_the_list_pages(site, admin, monkeypatch):
    caps = [Limit("erp", requests=1, per=60), Limit("another", concurrent=1)]
    site.tools.tool(lambda: "Posted.", name="post", limits=caps)
    agent = site.agent()
    script(agent, [call("post"), call("post")])
    assert "room in the limit erp." in admin.page(f"/loops/{site.run(agent).id}").text

    monkeypatch.setattr(limits, "PAGE", 1)
    first = admin.page("/limits")
    assert "erp requests per 60 s 1 1 0 1" in first.text
    assert "another" not in first.text
    assert "another concurrent" in admin.page(first.link("next")).text


def test_a_provider_that_is_down_is_named_with_its_time_and_its_waiting_loops(site, admin):
    agent = site.agent()
    providers = Providers(agent, "test")
    assert doctor(site.app, "outages") == ["ok: No provider is known to be down."]
    loops = start(site, agent, 10)
    pass_time(10)
    site.commit(loops[0].stop())
    [(since,)] = site.sql("SELECT down_since AT TIME ZONE 'UTC' FROM solid_loop.outages")

    down = f"has been down since {since:%b %d %H:%M:%S} UTC"
    assert f"model.test {down}. Loops that wait for it: 9." in admin.page("/alerts").text
    assert f"test at model.test {down} 9" in admin.page("/limits").text
    assert f"test at model.test, which {down}" in admin.page(f"/loops/{loops[-1].id}").text
    [finding] = doctor(site.app, "outages")
    assert finding.startswith("warning: test at model.test has been down since")
    assert f"{since:%H:%M:%S} UTC, with 9 loops waiting." in finding

    providers.down.clear()
    pass_time(10)
    assert "model.test" not in admin.page("/alerts").text + doctor(site.app, "outages")[0]


def test_a_provider_that_asks_for_a_pause_is_not_called_down(site, admin):
    agent = site.agent()
    script(agent, httpx.Response(429, headers={"retry-after": "60"}))
    site.run(agent)
    held = site.start(agent)
    run_jobs()
    for text in admin.page(f"/loops/{held.id}").text, doctor(site.app, "outages")[0]:
        assert "has asked for a pause until" in text
