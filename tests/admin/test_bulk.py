"""Actions on all the loops that match a filter."""

import httpx
import pytest

from flask_solidloop import Operator
from flask_solidloop.admin.views import bulk
from flask_solidloop.engine.api import bulk_actions
from flask_solidloop.engine.api.bulk_actions import apply_next_batch
from flask_solidloop.store.queries import actions
from flask_solidloop.testing import run_jobs, script
from tests.admin.visitor import STAFF
from tests.harness.site import Died, die


@pytest.fixture
def failing(site):
    """Starts loops, and lets them fail."""
    agent = site.agent()

    def start(count, content="Hello", **options):
        script(agent, *(httpx.Response(400) for _ in range(count)))
        loops = [site.start(agent, content, **options) for _ in range(count)]
        run_jobs()
        return loops

    return start


def count(admin, query):
    return admin.act(f"/bulk/{query}").headers["HX-Redirect"]


def apply_all(site):
    while apply_next_batch(site.runtime):
        pass
    site.fresh(None)


def test_only_the_loops_that_were_counted_and_confirmed_change(site, admin, failing):
    wanted, (frozen,), (other,) = failing(3, "Invoice"), failing(1, "Invoice"), failing(1)
    site.commit(frozen.freeze())
    listed = admin.page("/loops", search="invoice", status="Failed")
    (address,) = (url for url in listed.values("hx-post") if "/bulk/resume" in url)
    page = admin.act(address).headers["HX-Redirect"]
    assert "Resume 3 loops?" in admin.page(page).text
    assert "Support failed provider error 3" in admin.page(page).text
    assert not apply_next_batch(site.runtime)

    (later,) = failing(1, "Invoice")
    site.commit(wanted[0].stop())
    admin.act(f"{page}/confirm")
    assert admin.problem(f"{page}/confirm")[0] == 409
    assert "has resumed 0 of 3 loops so far" in admin.page("/loops").text
    apply_all(site)

    assert [loop.status for loop in wanted] == ["stopped", "queued", "queued"]
    assert {frozen.status, other.status, later.status} == {"failed"}
    assert "Finished: 3 of 3. 2 resumed 1 had changed" in admin.page(page).text
    assert f"{STAFF} resumed it, with many others" in admin.page(f"/loops/{wanted[1].id}").text
    assert f"{STAFF} resumed 2 of 3 loops" in admin.page("/actions").text


def test_a_loop_that_has_left_the_filters_status_is_not_stopped(site, admin, failing):
    revived, still_failed = failing(2)
    page = count(admin, "stop?status=failed&reason=Provider+error")
    assert "pending messages are discarded" in admin.page(page).text
    site.commit(revived.resume())
    admin.act(f"{page}/confirm")
    apply_all(site)
    assert (revived.status, still_failed.status) == ("queued", "stopped")


def test_it_reaches_only_the_operators_tenants(site, admin):
    agent = site.agent()
    own, *others = (site.start(agent, tenant=tenant) for tenant in ("acme", "globex", None))
    of_all = count(admin, "stop")
    site.solidloop.admin_auth(lambda _: Operator(STAFF, can=["view", "control"], tenants=["acme"]))
    assert admin.problem(f"{of_all}/confirm")[0] == 404
    admin.act(f"{count(admin, 'pause')}/confirm")
    apply_all(site)
    assert [loop.status for loop in (own, *others)] == ["paused", "queued", "queued"]


def test_a_batch_whose_worker_died_is_finished_and_resumes_no_loop_twice(
    site, admin, failing, monkeypatch
):
    loops, page = failing(2), count(admin, "resume")
    admin.act(f"{page}/confirm")
    with monkeypatch.context() as patch:
        patch.setattr(actions, "finish_batch", die)
        with pytest.raises(Died):
            apply_next_batch(site.runtime)
    assert not apply_next_batch(site.runtime)  # It is leased.
    script(site.runtime.agents["Support"], httpx.Response(400), httpx.Response(400))
    run_jobs()

    site.sql("UPDATE solid_loop.bulk_actions SET due_at = now()")
    apply_all(site)
    assert [loop.status for loop in loops] == ["failed", "failed"]
    assert "Finished: 2 of 2. 2 resumed" in admin.page(page).text


def test_a_locked_loop_is_named_and_the_rest_can_be_cancelled(site, admin, failing, monkeypatch):
    monkeypatch.setattr(bulk_actions, "BATCH", 2)
    monkeypatch.setattr("flask_solidloop.engine.api.bulk.SECONDS_BETWEEN_TRIES", 0)
    loops, page = failing(3), count(admin, "resume")
    admin.act(f"{page}/confirm")
    with site.runtime.engine.begin() as other:
        other.exec_driver_sql(f"SELECT FROM solid_loop.loops WHERE id = {loops[0].id} FOR UPDATE")
        apply_next_batch(site.runtime)
    assert "Under way: 2 of 3." in admin.page(page).text
    site.solidloop.admin_auth(lambda request: "colleague@example.com")
    admin.act(f"{page}/cancel")
    apply_all(site)

    assert [loop.status for loop in loops] == ["failed", "queued", "failed"]
    text = admin.page(page).text
    assert "Cancelled: 2 of 3." in text
    assert f"By {STAFF} Cancelled by colleague@example.com" in text
    assert f"1 left as they were #{loops[0].id} Another transaction keeps it locked." in text


def test_no_match_too_many_and_an_old_count_are_refused(site, admin, failing, monkeypatch):
    failing(2)
    assert admin.problem("/bulk/pause") == (409, "No loop that matches the filter can be paused.")
    assert "Did you mean 'failed'" in admin.problem("/bulk/resume?status=faild")[1]
    old = count(admin, "resume")
    site.sql("UPDATE solid_loop.bulk_actions SET created_at = now() - interval '2 hours'")
    assert "over an hour old" in admin.problem(f"{old}/confirm")[1]
    count(admin, "resume")
    assert admin.get(old).status_code == 404
    monkeypatch.setattr(bulk, "MAX_LOOPS", 1)
    assert "Narrow the filter" in admin.problem("/bulk/resume")[1]
