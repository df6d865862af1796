"""The admin's buttons and forms."""

import pytest

from flask_solidloop import Budget, CallContext, Loop
from flask_solidloop.testing import call, run_jobs, script
from tests.admin.visitor import STAFF, Visitor
from tests.harness.site import said


@pytest.fixture
def refunding(site):
    """Starts a loop that waits for approval. A refund of nothing is interrupted, once."""

    @site.tools.tool(requires_approval=True)
    def refund(amount: int, ctx: CallContext):
        if not amount and ctx.attempt == 1:
            raise ConnectionError
        return f"Paid {amount}."

    agent = site.agent()

    def start(amount):
        script(agent, call("refund", amount=amount), "Done.")
        return site.run(agent).tool_calls[0]

    return start


def led_to(site, response):
    return site.db.session.get(Loop, int(response.headers["HX-Redirect"].split("/")[-1]))


def test_start_a_loop(site, admin):
    site.agent()
    customer = site.add(site.Customer())
    form = {"agent": "Support", "content": "One\r\nTwo", "subject": f" Customer #{customer.id}"}
    mistakes = {
        "Did you mean 'Support'": {"agent": "Suport"},
        "empty": {"content": " "},
        "no row with the key '99'": {"subject": "customer:99"},
        "no row with the key 'x'": {"subject": "customer:x"},
        "Did you mean 'customer'": {"subject": "custmer:1"},
        "must be JSON": {"state": "{"},
        "must be a JSON object": {"state": "[]"},
    }
    for told, mistake in mistakes.items():
        status, text = admin.problem("/loops", **form | mistake)
        assert (status, told in text) == (400, True), text
    assert site.sql("SELECT id FROM solid_loop.loops") == []

    loop = led_to(site, admin.act("/loops", **form, title="Mine", state='{"a": 1}'))
    assert (loop.subject, loop.title, loop.state) == (customer, "Mine", {"a": 1})
    assert said(loop) == [("user", "One\nTwo")]


def test_pause_resume_freeze_and_stop(site, admin):
    loop = site.start(site.agent())
    path = f"/loops/{loop.id}"
    for verb, status in ("pause", "paused"), ("resume", "queued"), ("freeze", "paused"):
        assert f"/solidloop{path}/{verb}" in admin.page(path).values("action")
        assert admin.act(f"{path}/{verb}").headers["HX-Trigger"] == "changed"
        assert loop.status == status
    status, text = admin.problem(f"{path}/messages", content="Hello?")
    assert (status, "frozen" in text) == (409, True)
    admin.act(f"{path}/unfreeze")
    admin.act(f"{path}/stop")
    assert (loop.status, loop.frozen) == ("stopped", False)
    assert admin.problem(f"{path}/resume")[0] == 409


def test_resume_with_a_larger_budget(site, admin):
    site.tools.tool(lambda: "42", name="look")
    agent = site.agent(budget=Budget(tokens=1))
    script(agent, call("look"), "Done.")
    loop = site.run(agent)
    for bad in "-1", "NaN", "1e999", "ten", "1.500":
        assert admin.problem(f"/loops/{loop.id}/resume", tokens=bad)[0] == 400
    admin.act(f"/loops/{loop.id}/resume", tokens=" 5e3 ", cost="", seconds=".5")
    assert "of 5,000 tokens" in admin.page(f"/loops/{loop.id}").text
    assert loop.status == "queued"


def test_steer_cancel_and_fork(site, admin):
    agent = site.agent()
    script(agent, "Done.")
    loop = site.start(agent)
    for content in "Withdrawn.", "Kept.":
        admin.act(f"/loops/{loop.id}/messages", content=content)
    assert admin.problem(f"/loops/{loop.id}/messages", content="")[0] == 400
    withdrawn, kept = loop.pending_messages
    admin.act(f"/messages/{withdrawn.id}/cancel")
    run_jobs()
    assert said(loop) == [("user", "Hello"), ("user", "Kept."), ("assistant", "Done.")]
    assert admin.problem(f"/messages/{kept.id}/cancel")[0] == 409
    assert admin.problem(f"/messages/{withdrawn.id}/fork")[0] == 400

    fork = led_to(site, admin.act(f"/messages/{kept.id}/fork"))
    assert (fork.status, said(fork)) == ("paused", said(loop)[:2])


def test_approve_edit_and_reject(admin, refunding):
    def decided(amount, verb, **form):
        made = refunding(amount)
        assert admin.page("/approvals").ids("calls") == [made.id]
        for bad in "", "{", "[]", '{"amount": NaN}':
            assert admin.problem(f"/calls/{made.id}/approve", arguments=bad)[0] == 400
        admin.act(f"/calls/{made.id}/{verb}", **form)
        run_jobs()
        assert (made.decided_by, made.loop.status) == (STAFF, "completed")
        return made

    assert decided(5, "approve").result == "Paid 5."
    edited = decided(500, "approve", arguments='{\r\n"amount": 50}')
    assert edited.result.endswith("Paid 50.")
    assert 'own arguments { "amount": 500 }' in admin.page(f"/calls/{edited.id}").text
    rejected = decided(5, "reject", text="Too late.")
    assert rejected.result == "A person rejected the call. Too late."
    status, text = admin.problem(f"/calls/{rejected.id}/approve")
    assert (status, "its status is rejected" in text) == (409, True)


def test_settle_an_interrupted_call(site, admin, refunding):
    outcomes = {
        "complete": ("completed", "I checked."),
        "fail": ("failed", "I checked."),
        "retry": ("completed", "Paid 0."),
    }
    for verb, outcome in outcomes.items():
        made = refunding(0)
        site.commit(made.approve())
        run_jobs()
        assert "Nobody knows whether this call took effect" in admin.page("/approvals").text
        assert admin.problem(f"/calls/{made.id}/complete", text=" ")[0] == 400
        admin.act(f"/calls/{made.id}/{verb}", text="I checked.")
        run_jobs()
        assert (made.status, made.result, made.decided_by) == (*outcome, STAFF)


def test_a_button_works_on_a_loop_that_changes_under_a_stricter_isolation(make_site):
    site = make_site(SQLALCHEMY_ENGINE_OPTIONS={"isolation_level": "REPEATABLE READ"})
    loop_id = site.start(site.agent()).id
    site.commit()

    @site.solidloop.admin_auth
    def staff(request):
        site.db.session.get(site.Customer, 1)  # This takes the request's snapshot.
        site.sql("UPDATE solid_loop.loops SET revision = revision + 1")
        return STAFF

    Visitor(site).act(f"/loops/{loop_id}/pause")
    assert site.db.session.get(Loop, loop_id).status == "paused"
