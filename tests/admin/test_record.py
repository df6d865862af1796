"""Who did what is on the loop's timeline."""

from flask_solidloop.admin import timeline
from flask_solidloop.testing import call, run_jobs, script
from tests.admin.test_actions import led_to
from tests.admin.test_rights import ROUTES, ask, stage_for_acme
from tests.admin.visitor import STAFF, Visitor


def recorded(site):
    return [what for (what,) in site.sql("SELECT what FROM solid_loop.actions ORDER BY id")]


def test_every_route_that_acts_on_a_loop_records_it(site):
    _, ids = stage_for_acme(site)
    site.solidloop.admin_auth(lambda request: STAFF)
    for name, (_, _, address) in ROUTES.items():
        if address.startswith("POST") and "/bulk/" not in address:
            before = recorded(site)
            assert ask(Visitor(site), address, **ids).status_code < 400
            assert len(recorded(site)) > len(before), name


def test_the_timeline_has_each_action_among_the_steps_with_who_did_it(site, admin):
    site.tools.tool(lambda: "Paid.", name="refund", requires_approval=True)
    script(site.agent(), call("refund"), "Done.")
    loop = led_to(site, admin.act("/loops", agent="Support", content="Pay."))
    run_jobs()
    site.solidloop.admin_auth(lambda request: "<i>lead")
    admin.act(f"/calls/{loop.tool_calls[0].id}/approve")
    run_jobs()
    assert admin.problem(f"/loops/{loop.id}/pause")[0] == 409

    text = admin.page(f"/loops/{loop.id}").text.partition("Timeline")[2]
    order = [f"{STAFF} started it", "model turn", "<i>lead approved refund #1", "refund"]
    for words in order:
        _, found, text = text.partition(words)
        assert found, words
    assert recorded(site) == ["started it", "approved refund #1"]


def test_earlier_actions_are_a_link_away(site, admin, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_ACTIONS", 1)
    loop = site.start(site.agent())
    for verb in "freeze", "unfreeze":
        admin.act(f"/loops/{loop.id}/{verb}")
    page = admin.page(f"/loops/{loop.id}")
    assert " froze it" not in page.text
    assert f"/solidloop/actions?loop={loop.id}" in page.values("href")
    assert f"{STAFF} froze it" in admin.page("/actions", loop=loop.id).text
    assert " froze" not in admin.page("/actions", search="staff unfroze").text


def test_an_operator_who_is_erased_loses_their_name(site, admin):
    loop, person = site.start(site.agent()), site.add(site.Customer())
    person_id = person.id
    site.solidloop.admin_auth(lambda request: site.db.session.get(site.Customer, person_id))
    admin.act(f"/loops/{loop.id}/pause")
    admin.act("/bulk/resume")
    admin.act("/bulk/1/cancel")
    site.commit(site.solidloop.erase(person))
    names = "SELECT by FROM solid_loop.actions UNION ALL SELECT by FROM solid_loop.bulk_actions"
    assert site.sql(names) == [("[erased]",)] * 2
    assert site.sql("SELECT cancelled_by FROM solid_loop.bulk_actions") == [("[erased]",)]
