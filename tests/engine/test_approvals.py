"""Calls that wait for a person: to approve them, or to say what became of them."""

from datetime import timedelta
from decimal import Decimal

import pytest

from flask_solidloop import CallContext, InvalidTransition, Loop, Provider, ToolCall
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.harness.site import die, said


@pytest.fixture
def refund(site):
    @site.tools.tool(requires_approval=lambda arguments, ctx: arguments["amount"] > 50)
    def refund(amount: int) -> str:
        site.note(f"refunded {amount}")
        return f"Refunded {amount}."


def waiting_loop(site, *amounts, **settings):
    agent = site.agent(**settings)
    script(agent, [call("refund", amount=amount) for amount in amounts], "Done.")
    return site.run(agent)


def decide(site, made, decision):
    return site.meanwhile(lambda key: decision(site.db.session.get(ToolCall, key)), made.id)


def test_a_call_waits_for_approval_with_no_job_and_its_sibling_runs(site, refund):
    asked = []
    loop = waiting_loop(site, "80", 20, on_approval_needed=lambda self, it: asked.append(it.id))
    [made] = loop.wait(0).pending_approvals
    assert (loop.status, loop.waiting_for, asked) == ("waiting", "approval", [made.id])
    assert (made.attempts, site.notes(), site.jobs(), site.reap_later()) == (
        0,
        ["refunded 20"],
        [],
        [],
    )

    site.commit(made.approve(by=site.add(site.Customer())))
    run_jobs()
    assert (loop.output, made.result, made.attempts) == ("Done.", "Refunded 80.", 1)
    assert (made.decided_by, made.decided_at > made.created_at) == ("customer 1", True)


@pytest.mark.parametrize("order", [1, -1])
def test_two_decisions_each_reach_their_own_call(site, refund, order):
    loop = waiting_loop(site, 60, 70)
    first, second = loop.pending_approvals
    decisions = [(first, ToolCall.approve), (second, lambda it: it.reject("Too much.", by="desk"))]
    for made, decision in decisions[::order]:
        assert loop.waiting_for == "approval"
        decide(site, made, decision).result()
        run_jobs()
    assert said(loop)[2:4] == [
        ("tool", "Refunded 60."),
        ("tool", "A person rejected the call. Too much."),
    ]
    assert (second.status, second.decided_by, site.notes()) == ("rejected", "desk", ["refunded 60"])


@pytest.mark.parametrize("rival_approves", [True, False])
def test_two_people_deciding_one_call_run_it_once(site, refund, rival_approves):
    [made] = waiting_loop(site, 60).pending_approvals
    made.approve(by="first")
    rival = decide(
        site, made, lambda it: it.approve(by="second") if rival_approves else it.reject("No.")
    )
    site.until_blocked()
    site.commit()
    assert isinstance(rival.exception(), type(None) if rival_approves else InvalidTransition)
    run_jobs()
    assert (made.decided_by, site.notes()) == ("first", ["refunded 60"])


def test_edited_arguments_are_validated_and_the_model_is_told(site, refund):
    [made] = waiting_loop(site, 900).pending_approvals
    with pytest.raises(ValueError, match="amount"):
        made.approve(arguments={"amount": "ninety"})
    site.commit(made.approve(arguments={"amount": 90}))
    with pytest.raises(InvalidTransition, match="other arguments"):
        made.approve()
    site.db.session.rollback()
    run_jobs()
    assert (made.arguments, site.notes()) == ({"amount": 90}, ["refunded 90"])
    assert made.result == '[A person changed the arguments to {"amount": 90}]\nRefunded 90.'


def test_a_rule_that_raises_lets_nothing_run(site):
    site.tools.tool(
        lambda amount: site.note("ran"), name="refund", requires_approval=lambda *_: 1 / 0
    )
    loop = waiting_loop(site, 60)
    assert (loop.status, site.notes()) == ("failed", [])


def test_a_call_that_needs_approval_cannot_be_settled_around_it(site, refund):
    [made] = waiting_loop(site, 60).pending_approvals
    for shortcut in made.retry, lambda: made.complete("Refunded."):
        with pytest.raises(InvalidTransition, match="awaiting_approval"):
            shortcut()


@pytest.mark.parametrize("dialect", ["openai", "openai_responses", "anthropic", "gemini"])
@pytest.mark.parametrize("stops", [True, False])
def test_stop_or_send_during_an_approval_leaves_the_result_before_the_text(
    site, refund, dialect, stops
):
    loop = waiting_loop(site, 60, provider=Provider("test", dialect=dialect))
    [made] = loop.pending_approvals
    site.commit(stops and loop.stop(), loop.send("Never mind"))
    if stops:
        with pytest.raises(InvalidTransition, match="cancelled"):
            made.approve()
    else:
        assert loop.waiting_for == "approval"
        made.reject("They changed their mind.")
    site.commit()
    run_jobs()
    assert [role for role, _ in said(loop)] == ["user", "assistant", "tool", "user", "assistant"]
    request = loop.events[-1].request
    assert 0 < request.index(made.result[:20]) < request.index("Never mind")
    assert site.notes() == []


@pytest.mark.parametrize(
    ("decision", "result", "effects"),
    [
        (lambda made: made.complete({"refunded": 60}, by="desk"), '{"refunded": 60}', 1),
        (lambda made: made.fail("The bank has no such refund."), "The bank has no such refund.", 1),
        (ToolCall.retry, "Refunded.", 2),
    ],
)
def test_an_approved_call_that_is_interrupted_waits_for_a_person(site, decision, result, effects):
    keys, asked = [], []

    @site.tools.tool(requires_approval=True)
    def refund(amount: int, ctx: CallContext) -> str:
        keys.append(ctx.idempotency_key)
        return die() if len(keys) == 1 else "Refunded."

    loop = waiting_loop(site, 60, on_approval_needed=lambda self, it: asked.append(it.status))
    [made] = loop.pending_approvals
    site.commit(made.approve(by="desk"))
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert (loop.wait(0).waiting_for, made.attempts, len(keys)) == ("decision", 1, 1)
    assert asked == ["awaiting_approval", "interrupted"]
    site.commit(decision(made))
    run_jobs()
    assert (loop.output, made.result, made.decided_by) == ("Done.", result, "desk")
    assert keys == keys[:1] * effects


def test_report_tells_the_model_that_nobody_knows(site):
    site.tools.tool(lambda: die(), name="act", if_interrupted="report")
    agent = site.agent()
    script(agent, call("act"), "I will check.")
    loop = site.start(agent)
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert "may or may not have taken effect" in loop.tool_calls[0].result
    assert (loop.output, loop.tool_calls[0].attempts) == ("I will check.", 1)


@pytest.mark.parametrize("trouble", ["exception", "timeout"])
def test_ask_covers_a_timeout_and_an_unexpected_exception(site, trouble):
    never = Gate()

    @site.tools.tool(if_interrupted="ask", timeout=600 if trouble == "exception" else 1)
    def act():
        return 1 / 0 if trouble == "exception" else never.wait()

    agent = site.agent()
    script(agent, call("act"))
    site.worker()
    loop = site.start(agent).wait(30)
    never.open()
    assert (loop.waiting_for, loop.tool_calls[0].status) == ("decision", "interrupted")
    assert ("ZeroDivision" if trouble == "exception" else "timed out") in loop.tool_calls[0].error


@pytest.mark.parametrize(("atomic", "rows"), [(True, 1), (False, 2)])
def test_an_atomic_tool_that_commits_and_dies_leaves_its_rows_once(site, atomic, rows):
    @site.tools.tool(atomic=atomic, if_interrupted="retry")
    def act(ctx: CallContext):
        site.commit(site.note("kept"))
        site.note("undone")
        site.db.session.rollback()
        return ctx.attempt > 1 or die()

    agent = site.agent()
    script(agent, call("act"), "Done.")
    loop = site.start(agent)
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert (loop.output, site.notes()) == ("Done.", ["kept"] * rows)


def test_an_approval_on_a_paused_loop_runs_at_the_resume(site, refund):
    loop = waiting_loop(site, 60)
    site.elsewhere(loop.id, Loop.pause)
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    assert site.notes() == []
    site.commit(loop.resume())
    run_jobs()
    assert site.notes() == ["refunded 60"]


def deploy(site, function, name="pay"):
    site.tools._tools.clear()
    site.tools.tool(function, name=name, requires_approval=True)


@pytest.fixture
def approval(site):
    """A call that waits, of a tool whose currency is EUR by default."""
    deploy(site, lambda amount, currency="EUR": f"{amount} {currency}")
    asked = []
    agent = site.agent(on_approval_needed=lambda self, made: asked.append(made.error))
    script(agent, call("pay", amount=10), "Done.")
    return site.run(agent).pending_approvals[0], asked


@pytest.mark.parametrize("edit", [None, {"amount": 10, "currency": "EUR"}, {"amount": 9}])
def test_an_approval_covers_the_defaults_of_its_day(site, approval, edit):
    made, _ = approval
    assert made.arguments == {"amount": 10, "currency": "EUR"}
    site.commit(made.approve(arguments=edit))
    deploy(site, lambda amount, currency="USD": f"{amount} {currency}")
    run_jobs()
    assert made.result.endswith("9 EUR") if edit == {"amount": 9} else made.result == "10 EUR"


@pytest.mark.parametrize(
    ("function", "name", "why"),
    [
        (lambda amount, currency="EUR": "Paid.", "transfer", "no tool 'pay'"),
        (lambda cents: "Paid.", "pay", "cents"),
        (lambda amount, currency="EUR", fee=5: "Paid.", "pay", "new defaults"),
    ],
    ids=["renamed", "other arguments", "one more default"],
)
def test_a_call_that_cannot_run_as_approved_goes_back_to_a_person(
    site, approval, function, name, why
):
    made, asked = approval
    site.commit(made.approve(by="desk"))
    deploy(site, function, name)
    run_jobs()
    assert (made.loop.pending_approvals, made.approved, made.attempts) == ([made], False, 0)
    assert why in asked[1]
    site.commit(made.approve() if why == "new defaults" else made.reject("Use the new tool."))
    run_jobs()
    assert (made.loop.output, made.is_error) == ("Done.", why != "new defaults")


def test_an_edit_keeps_every_digit(site):
    def pay(amount: Decimal):
        return str(amount)

    deploy(site, pay)
    script(agent := site.agent(), call("pay", amount=1), "Done.")
    [made] = site.run(agent).pending_approvals
    site.commit(made.approve(arguments={"amount": Decimal("1.234567890123456789")}))
    run_jobs()
    assert made.result.count("1.234567890123456789") == 2


def test_an_approver_can_read_what_the_user_has_written_since(site, refund):
    child = site.agent("Clerk")
    script(parent := site.agent(mcps=[child.as_tool("Ask.")]), call("clerk", task="Refund."))
    script(child, call("refund", amount=60))
    loop = site.run(parent)
    site.commit(loop.send("Wait, do not refund it."), loop.send("Later.", at=timedelta(days=1)))
    [made] = loop.pending_approvals
    assert [message.text for message in made.messages_since] == ["Wait, do not refund it."]
