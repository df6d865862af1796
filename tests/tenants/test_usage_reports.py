"""`solidloop.usage` and `flask solidloop usage`."""

import csv
import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from flask_solidloop.store.models import Charge

LONG = "0.1234567890123456789012345678901"


@pytest.fixture
def site(make_site):
    """Its connections are 14 hours ahead of UTC."""
    zone = {"connect_args": {"options": "-c timezone=Pacific/Kiritimati"}}
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS=zone)
    charge(site, "acme", LONG, "2026-01-31T23:59:59Z")
    charge(site, "acme", "1000", "2026-02-01T00:00:00Z")
    charge(site, "7", "0.00000001", "2026-02-01T12:00:00Z")
    charge(site, None, None, "2026-02-02T00:00:00Z")
    return site


def charge(site, tenant, cost, at="2026-03-01T00:00:00Z"):
    row = Charge(message_id=site.db.session.query(Charge).count(), number=0, agent="Support")
    row.tenant, row.model, row.cost, row.tokens_prompt = tenant, "m", cost and Decimal(cost), 1000
    row.created_at = datetime.fromisoformat(at)
    site.add(row)


def command(site, *arguments):
    return site.app.test_cli_runner().invoke(args=["solidloop", "usage", *arguments])


def test_sums_are_exact_and_unpriced_is_not_free(site):
    assert [(r.tenant, r.requests, r.unpriced, r.cost) for r in site.solidloop.usage()] == [
        ("7", 1, 0, Decimal("0.00000001")),
        ("acme", 2, 0, Decimal(f"100{LONG}")),
        (None, 1, 1, None),
    ]


def test_days_and_bounds_are_in_utc(site):
    usage, first = site.solidloop.usage, date(2026, 2, 1)
    assert [(row.day.day, row.requests) for row in usage(by="day")] == [(31, 1), (1, 2), (2, 1)]
    assert usage(until=first, by=())[0].requests == 1
    assert usage(since=first, until=datetime(2026, 2, 2, tzinfo=UTC), by=())[0].requests == 2
    assert [row.tenant for row in usage(tenant=7)] == ["7"]
    assert usage(tenant="nobody") == []


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"by": ["tenants"]}, "Did you mean 'tenant'"),
        ({"by": None}, "takes names"),
        ({"since": datetime.fromisoformat("2026-01-01")}, "no time zone"),
        ({"until": "2026-01-01"}, "takes a date"),
        ({"since": date(2026, 2, 1), "until": date(2026, 1, 1)}, "is after"),
        ({"tenant": ["acme"]}, "tenant"),
    ],
)
def test_bad_input_is_refused(site, given, says):
    with pytest.raises((TypeError, ValueError), match=says):
        site.solidloop.usage(**given)


def test_the_table(site):
    charge(site, "a\x1b[2J\nb", "1")
    lines = command(site).output.splitlines()
    assert lines[0].split()[:3] == ["tenant", "requests", "unpriced"]
    assert lines[1].split() == ["7", "1", "0", "0", "1,000", "0", "0", "0", "0.00000001"]
    assert (len(lines), len(set(map(len, lines)))) == (5, 1)
    assert command(site, "--tenant=nobody").output == "Nothing was used.\n"


def test_json_has_every_digit(site):
    bounds = "--since=2026-01-31", "--until=2026-02-01"
    [row] = json.loads(command(site, *bounds, "--by=day, model", "--by=agent", "--json").output)
    assert [row[name] for name in ("day", "model", "cost")] == ["2026-01-31", "m", LONG]
    [row] = json.loads(command(site, "--by=", "--until=2999-01-01", "--json").output)
    assert row["requests"] == 4


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "'=1+1", '=a,"b";c'])
def test_a_name_is_text_in_the_csv(site, name):
    charge(site, name, "0.50")
    [row] = csv.DictReader(command(site, f"--tenant={name}", "--csv").output.splitlines())
    assert (row["tenant"], row["cost"]) == (f"'{name}", "0.5")


@pytest.mark.parametrize("arguments", ["--by=week", "--since=soon", "--csv --json", "--tenant="])
def test_a_mistake_in_the_arguments(site, arguments):
    assert command(site, *arguments.split()).exit_code == 2
