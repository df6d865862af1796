"""Tenants and their spend in the admin."""

import pytest

from flask_solidloop import Price
from flask_solidloop.admin.views import spend
from tests.admin.visitor import STAFF, Visitor

MARKUP = "<i>a&b</i>"


@pytest.fixture
def admin(site):
    site.solidloop.admin_auth(lambda request: STAFF)
    return Visitor(site)


@pytest.fixture
def loops(site, model):
    """A priced turn costs $1."""
    model.rule = lambda body: "Hi."
    priced = site.agent(provider=model.provider(price=Price(input=100_000, output=0)))
    made = [site.run(priced, tenant=name, priority=7) for name in (MARKUP, "acme", "acme")]
    return [*made, site.run(site.agent("Local", provider=model.provider()))]


def test_a_loop_shows_its_tenant_and_the_list_filters_by_it(admin, loops):
    assert f"Tenant {MARKUP} Priority 7" in admin.page(f"/loops/{loops[0].id}").text
    assert admin.page("/loops", tenant="acme").ids("loops") == [loops[2].id, loops[1].id]
    assert MARKUP in admin.page("/loops").text


def test_spend_by_each_group(admin, loops):
    assert (
        f"acme 2 20 0 10 0 0 $2.00 {MARKUP} 1 10 0 5 0 0 $1.00 No tenant 1 10 0 5 0 1 \N{EN DASH} "
        "Total 4 40 0 20 0 1 $3.00"
    ) in admin.page("/spend").text
    assert "Support 3 " in admin.page("/spend", by="agent").text
    assert "test 4 " in admin.page("/spend", by="model").text
    assert "Total 2 " in admin.page("/spend", by="day", tenant="acme").text
    assert "Nothing was spent" in admin.page("/spend", to="2020-01-31").text
    assert "Total 4 " in admin.page("/spend", **{"from": "0001-01-01", "to": "9999-12-31"}).text


def test_the_total_includes_rows_that_are_not_shown(admin, loops, monkeypatch):
    monkeypatch.setattr(spend, "MAX_ROWS", 1)
    assert "$2.00 Total of all 3 4 " in admin.page("/spend").text


@pytest.mark.parametrize("query", ["by=week", "to=soon", "from=2999-01-01", "tenant=" + "x" * 201])
def test_a_bad_filter(admin, query):
    assert admin.get(f"/solidloop/spend?{query}").status_code == 400
