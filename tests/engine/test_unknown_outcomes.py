"""A call that may have had its effect: who is told, and which key a repeat gets."""

from decimal import Decimal

import pytest
import sqlalchemy as sa

from flask_solidloop import CallContext, InvalidTransition, McpServer, ToolCall, ToolError
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die

UNKNOWN = "may or may not have taken effect"


def run_out(site):
    """Runs jobs, and those that follow a back-off."""
    for _ in range(15):
        run_jobs()
        skip_time(61)


def lose_a_second_database(site):
    sa.create_engine("postgresql+psycopg://127.0.0.1:1/down", poolclass=sa.NullPool).connect()


def lose_the_connection(site):
    session = site.db.session
    session.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = 1"))
    pid = session.connection().connection.dbapi_connection.info.backend_pid
    while site.sql("SELECT 1 FROM pg_stat_activity WHERE pid = :pid", pid=pid):
        pass


def write_while_read_only(site):
    site.db.session.execute(sa.text("SET TRANSACTION READ ONLY"))
    site.db.session.execute(sa.text("INSERT INTO note (text) VALUES ('no')"))


@pytest.mark.parametrize(
    "trouble", [lose_a_second_database, lose_the_connection, write_while_read_only]
)
def test_a_database_fault_after_a_mail_does_not_send_it_again(site, trouble):
    mails = []
    site.tools.tool(lambda: [mails.append(1), trouble(site)], name="mail")
    script(agent := site.agent(), call("mail"), "I will check.")
    loop = site.start(agent)
    run_out(site)
    assert (mails, loop.output) == ([1], "I will check.")
    assert UNKNOWN in loop.tool_calls[0].result


def test_a_tools_own_read_only_error_is_no_outage(site):
    site.tools.tool(lambda: write_while_read_only(site), name="act", idempotent=True)
    script(agent := site.agent(), call("act"), "Sorry.")
    [made] = site.run(agent).tool_calls
    assert (made.attempts, made.result[:30]) == (1, "act failed with InternalError.")


@pytest.mark.parametrize(
    ("options", "runs", "status"),
    [
        ({}, 1, "failed"),
        ({"idempotent": False}, 1, "failed"),
        ({"idempotent": True}, 2, "completed"),
        ({"read_only": True}, 2, "completed"),
        ({"if_interrupted": "retry"}, 2, "completed"),
        ({"requires_approval": True}, 1, "interrupted"),
        ({"requires_approval": True, "idempotent": True}, 2, "completed"),
    ],
    ids=str,
)
def test_after_a_death_only_a_tool_that_says_it_may_runs_again(site, options, runs, status):
    effects = []

    @site.tools.tool(**options)
    def act():
        effects.append(1)
        return len(effects) > 1 or die()

    script(agent := site.agent(), call("act"), "Done.")
    loop = site.start(agent)
    if options.get("requires_approval"):
        run_jobs()
        site.commit(loop.pending_approvals[0].approve())
    site.run_until_death()
    site.reap_later()
    run_jobs()
    [made] = loop.tool_calls
    assert (len(effects), made.status) == (runs, status)
    if status == "failed":
        assert UNKNOWN in made.result
        assert "were undone" in made.result


@pytest.fixture
def bank(site):
    """Each attempt does the next of `bank.does`, and notes its key."""

    def pay(amount: Decimal, ctx: CallContext, currency: str = "EUR"):
        pay.keys.append(ctx.idempotency_key)
        return pay.does.pop(0)(ctx) if pay.does else "Paid."

    pay.keys, pay.does = [], []
    return site.tools.tool(pay)


def gateway_timeout(ctx):
    raise RuntimeError("504")


def declined(ctx):
    raise ToolError("Declined.")


def same_as(keys):
    """The keys as small numbers, equal where the keys are."""
    return [list(dict.fromkeys(keys)).index(key) for key in keys]


@pytest.mark.parametrize("first", [gateway_timeout, lambda ctx: ctx.defer(1)])
def test_a_repeat_keeps_the_key_until_an_outcome_is_known(site, bank, first):
    bank.does = [first, gateway_timeout, gateway_timeout]
    repeats = [
        call("pay", amount=10),
        call("pay", amount=11),
        call("pay", currency="EUR", amount="10.00"),
        call("pay", amount=10.0),
        call("pay", amount=10),
    ]
    script(agent := site.agent(), *repeats, "Done.")
    loop = site.start(agent)
    run_out(site)
    assert same_as(bank.keys) == [0, 1, 0, 0, 2]
    assert bank.keys == [str(made.idempotency_key) for made in loop.tool_calls]
    assert UNKNOWN in loop.tool_calls[0].result


def test_a_refusal_by_the_tool_is_a_known_outcome(site, bank):
    bank.does = [declined]
    script(agent := site.agent(), call("pay", amount=10), call("pay", amount=10), "Done.")
    site.run(agent)
    assert same_as(bank.keys) == [0, 1]


def test_a_repeat_after_a_timeout_keeps_the_key(site):
    keys, never = [], Gate()

    @site.tools.tool(timeout=1)
    def pay(ctx: CallContext):
        keys.append(ctx.idempotency_key)
        return len(keys) > 1 or never.wait()

    script(agent := site.agent(), call("pay"), call("pay"), "Done.")
    site.worker()
    site.start(agent).wait(30)
    never.open()
    assert same_as(keys) == [0, 0]


def test_a_repeat_after_a_stop_or_in_a_fork_keeps_the_key(site, bank):
    bank.does = [lambda ctx: ctx.defer()]
    script(agent := site.agent(), call("pay", amount=10), *[call("pay", amount=10), "Done."] * 2)
    loop = site.run(agent)
    site.commit(loop.stop())
    fork = loop.fork(loop.messages[-1])
    for each in loop, fork:
        site.commit(each.send("Try again."), each.resume())
        run_jobs()
    assert same_as(bank.keys) == [0, 0, 0]


def test_a_second_child_that_repeats_the_first_ones_call_keeps_the_key(site, bank):
    bank.does = [gateway_timeout]
    child = site.agent("Payer")
    parent = site.agent(mcps=[child.as_tool("Pay.")])
    script(parent, call("payer", task="Pay."), call("payer", task="Again."), "Done.")
    script(child, call("pay", amount=10), "No idea.", call("pay", amount=10), "Paid.")
    site.run(parent)
    assert same_as(bank.keys) == [0, 0]


def test_a_result_that_comes_too_late_is_kept_and_answers_the_repeat(site, bank):
    bank.does = [lambda ctx: ctx.defer(60)] * 2
    script(agent := site.agent(), call("pay", amount=10), "Hm.", call("pay", amount=10), "Paid.")
    loop = site.run(agent)
    run_out(site)
    [late] = loop.tool_calls
    site.commit(late.complete("Receipt 7."))
    assert (late.status, late.outside_result["content"][0]["text"]) == ("failed", "Receipt 7.")
    site.commit(loop.send("Try again."))
    run_jobs()
    assert (loop.output, loop.tool_calls[1].result) == ("Paid.", "Receipt 7.")


def test_a_late_result_reaches_the_repeat_that_waits(site, bank):
    bank.does = [lambda ctx: ctx.defer(60), lambda ctx: ctx.defer()]
    script(agent := site.agent(), call("pay", amount=10), call("pay", amount=10), "Paid.")
    loop = site.run(agent)
    run_out(site)
    site.commit(loop.tool_calls[0].complete("Receipt 7."))
    run_jobs()
    assert (loop.output, loop.tool_calls[1].result) == ("Paid.", "Receipt 7.")


@pytest.mark.parametrize("option", [{"requires_approval": True}, {"if_interrupted": "ask"}])
def test_a_person_is_asked_when_such_a_deferral_expires(site, bank, option):
    asked, bank.does = [], [lambda ctx: ctx.defer(60)]
    agent = site.agent(
        mcps=[McpServer("bank", site.tools, **option)],
        on_approval_needed=lambda self, made: asked.append(made.status),
    )
    script(agent, call("pay", amount=10), "Paid.")
    loop = site.run(agent)
    site.commit(*[made.approve() for made in loop.pending_approvals])
    run_out(site)
    assert (loop.waiting_for, asked[-1]) == ("decision", "interrupted")
    site.commit(loop.tool_calls[0].complete("Receipt 7."))  # Its writes were not lost.
    run_jobs()
    assert loop.output == "Paid."


@pytest.mark.parametrize("webhook_comes", ["before the reaper", "after the reaper", "last"])
@pytest.mark.parametrize("option", ["idempotent", "requires_approval", None])
def test_a_result_from_outside_never_stands_in_for_lost_writes(site, option, webhook_comes):
    @site.tools.tool(**({option: True} if option else {}))
    def pay(ctx: CallContext):
        if ctx.attempt == 1:
            die()
        site.note("payment")
        ctx.defer()

    script(agent := site.agent(), call("pay"), "Done.")
    loop = site.start(agent)
    if option == "requires_approval":
        run_jobs()
        site.commit(loop.pending_approvals[0].approve())
    site.run_until_death()
    for moment, then in [
        ("before the reaper", site.reap_later),
        ("after the reaper", run_jobs),
        ("last", run_jobs),
    ]:
        if moment == webhook_comes:
            site.commit(loop.tool_calls[0].complete("Receipt 7."))
        then()

    [made] = loop.tool_calls
    if option == "requires_approval":
        assert (made.status, made.outside_result["isError"]) == ("interrupted", False)
        site.commit(made.retry(by="desk"))
        run_jobs()
    if option:
        assert (made.result, site.notes()) == ("Receipt 7.", ["payment"])
    else:
        assert (made.status, made.outside_result["isError"]) == ("failed", False)
        assert ("Receipt 7." in made.result) == (webhook_comes != "last")


def test_a_verdict_on_a_call_that_runs_again_is_refused_and_not_recorded(site):
    refusals = []

    def say_it_failed(call_id):
        with pytest.raises(InvalidTransition, match="being run again") as refusal:
            site.db.session.get(ToolCall, call_id).fail("No such payment.", by="second")
        refusals.append(refusal)

    @site.tools.tool(if_interrupted="ask")
    def pay(ctx: CallContext):
        assert ctx.attempt > 1
        site.meanwhile(say_it_failed, ctx.tool_call.id).result(30)
        return "Paid."

    script(agent := site.agent(), call("pay"), "Done.")
    [made] = site.run(agent).tool_calls
    site.commit(made.retry(by="first"))
    run_jobs()
    assert (made.result, made.decided_by, len(refusals)) == ("Paid.", "first", 1)
