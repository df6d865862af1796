"""A tool's `key=` and `preview=`."""

import pytest

from flask_solidloop import (
    CallContext,
    ConfigurationError,
    InvalidTransition,
    Limit,
    ToolCall,
    ToolError,
)
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.site import die


@pytest.fixture
def bank(site):
    """`bank.then` holds what the next payments do after the money has gone."""

    def bank(**options):
        @site.tools.tool(key=lambda arguments, ctx: f"invoice:{arguments['invoice']}", **options)
        def pay(invoice: int, ctx: CallContext) -> str:
            bank.paid.append((invoice, ctx.idempotency_key))
            if bank.then:
                bank.then.pop(0)(ctx)
            return f"Paid {invoice}."

        bank.agent = site.agent()

    def pays(*invoices, **options):
        script(bank.agent, [call("pay", invoice=each) for each in invoices])
        loop = site.start(bank.agent, **options)
        site.finish(site.claim(next(job for job in site.jobs() if job.loop_id == loop.id)))
        return loop

    def run(replies):
        script(bank.agent, *["Done."] * replies)
        run_jobs()

    bank.paid, bank.then, bank.pays, bank.run = [], [], pays, run
    return bank


def refuse(ctx):
    raise ToolError("No funds.")


def test_equal_calls_in_a_turn_and_in_other_loops_pay_once_for_each_tenant(site, bank):
    bank()
    first, second, other = bank.pays(7, "7"), bank.pays(7), bank.pays(7, tenant="other")
    bank.run(3)
    results = [made.result for loop in (first, second) for made in loop.tool_calls]
    assert all(result.endswith("Paid 7.") for result in results)
    assert sum("was not done again" in result for result in results) == 2
    assert other.tool_calls[0].result == "Paid 7."
    assert len(set(bank.paid)) == len(bank.paid) == 2


def test_a_key_outlives_its_loop(site, bank):
    bank()
    loop = bank.pays(7)
    bank.run(1)
    site.commit(loop.delete())
    later = bank.pays(7)
    bank.run(1)
    assert (len(bank.paid), "no longer stored" in later.tool_calls[0].result) == (1, True)


def test_a_known_failure_frees_the_key(bank):
    bank()
    bank.then.append(refuse)
    loops = bank.pays(7), bank.pays(7)
    bank.run(2)
    assert sorted(loop.tool_calls[0].result for loop in loops) == ["No funds.", "Paid 7."]
    assert bank.paid[0] == bank.paid[1]


def test_one_approval_serves_all_and_a_waiting_call_holds_up_no_other(site, bank):
    bank(requires_approval=lambda arguments, ctx: arguments["invoice"] == 7)
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7, 8)
    bank.run(0)
    assert (second.waiting_for, second.pending_approvals, site.jobs()) == ("result", [], [])
    assert [invoice for invoice, _ in bank.paid] == [8]
    site.commit(first.pending_approvals[0].approve())
    bank.run(2)
    assert (second.output, len(bank.paid)) == ("Done.", 2)


def test_an_edit_gives_up_the_old_key_and_takes_the_new(site, bank):
    bank(requires_approval=True)
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    site.commit(first.pending_approvals[0].approve(arguments={"invoice": 8}))
    bank.run(1)
    site.commit(second.pending_approvals[0].approve(arguments={"invoice": 8}))
    bank.run(1)
    assert [invoice for invoice, _ in bank.paid] == [8]


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize(("decision", "payments"), [("complete", 1), ("fail", 2)])
def test_after_an_unknown_outcome_a_person_decides(site, bank, is_deleted, decision, payments):
    bank()
    bank.then.append(lambda ctx: 1 / 0)
    first = bank.pays(7)
    bank.run(1)
    site.commit(is_deleted and first.delete())
    second = bank.pays(7)
    bank.run(0)
    third = bank.pays(7)
    bank.run(0)
    assert (second.waiting_for, third.waiting_for, len(bank.paid)) == ("decision", "result", 1)
    site.commit(getattr(second.tool_calls[0], decision)("Paid 7.", by="desk"))
    bank.run(2)
    assert (third.tool_calls[0].status, len(bank.paid)) == ("completed", payments)


def test_an_idempotent_tool_repeats_an_unknown_act_with_the_same_idempotency_key(bank):
    bank(idempotent=True)
    bank.then.append(lambda ctx: 1 / 0)
    loops = bank.pays(7), bank.pays(7)
    bank.run(2)
    assert [loop.output for loop in loops] == ["Done.", "Done."]
    assert bank.paid == [bank.paid[0]] * 2


def test_a_late_webhook_settles_the_next_call_with_that_key(site, bank):
    bank()
    bank.then.append(lambda ctx: ctx.defer(60))
    first = bank.pays(7)
    bank.run(0)
    skip_time(61)
    bank.run(1)
    site.commit(first.tool_calls[0].complete("Paid late."))
    second = bank.pays(7)
    bank.run(1)
    assert (second.tool_calls[0].result, len(bank.paid)) == ("Paid late.", 1)


def test_a_host_that_keeps_the_key_locked_blocks_no_worker(site, bank):
    bank()
    bank.then.append(lambda ctx: ctx.defer())
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    first.tool_calls[0].complete("Paid.")
    site.meanwhile(run_jobs).result(30)
    site.commit()
    skip_time(1)
    bank.run(2)
    assert (second.tool_calls[0].result[-5:], len(bank.paid)) == ("Paid.", 1)


def test_an_outside_client_cannot_call_a_tool_with_a_key(site, bank):
    bank()
    reply = site.tools.deliver({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}, CallContext())
    assert reply["result"]["tools"] == []


def test_a_rule_of_the_wrong_shape_is_refused_and_no_key_means_no_call(site):
    with pytest.raises(ConfigurationError, match=r"key of pay must be a function of \(arguments"):
        site.tools.tool(lambda: 1, name="pay", key="invoice")
    site.tools.tool(lambda: site.note("paid"), name="pay", key=lambda arguments, ctx: None)
    agent = site.agent()
    script(agent, call("pay"))
    assert (site.run(agent).reason, site.notes()) == ("configuration", [])


def test_a_call_whose_preview_has_changed_needs_approval_again(site, bank):
    account = ["NO11"]
    bank(requires_approval=True, preview=lambda arguments, ctx: f"To {account[-1]}")
    loop = bank.pays(7)
    bank.run(0)
    [made] = loop.pending_approvals
    account.append("XX99")

    def approve_twice(call_id):
        stale = site.db.session.get(ToolCall, call_id)
        site.meanwhile(lambda: site.db.session.get(ToolCall, call_id).approve()).result()
        site.meanwhile(run_jobs).result()
        stale.approve()

    with pytest.raises(InvalidTransition, match="new preview"):
        site.meanwhile(approve_twice, made.id).result()
    site.fresh(None)
    assert (made.earlier_preview, made.preview, bank.paid) == ("To NO11", "To XX99", [])
    site.commit(made.approve())
    bank.run(1)
    assert made.result == "Paid 7."


def test_an_edit_of_a_repeat_pays_under_its_own_key_and_leaves_the_first_in_doubt(site, bank):
    bank(idempotent=True, requires_approval=True, if_interrupted="retry")
    bank.then.append(lambda ctx: ctx.defer())
    first = bank.pays(7)
    bank.run(0)
    site.commit(first.pending_approvals[0].approve())
    bank.run(0)
    site.commit(first.stop())
    second = bank.pays(7)
    bank.run(0)
    site.commit(second.pending_approvals[0].approve(arguments={"invoice": 8}))
    bank.run(1)
    again, other = bank.pays(8), bank.pays(7)
    bank.run(1)
    assert [invoice for invoice, _ in bank.paid] == [7, 8]
    assert bank.paid[0][1] != bank.paid[1][1]
    assert (again.output, other.waiting_for) == ("Done.", "approval")
    site.commit(other.pending_approvals[0].reject("No."))
    bank.run(1)
    site.tools.tool(lambda: bank.paid.clear(), name="wire", key=lambda *_: "invoice:7")
    script(bank.agent, call("wire"))
    assert (site.run(bank.agent).waiting_for, len(bank.paid)) == ("decision", 2)


def test_an_edit_after_a_persons_retry_takes_its_own_key(site, bank):
    account = ["NO11"]
    bank(requires_approval=True, preview=lambda arguments, ctx: account[-1])
    bank.then.append(lambda ctx: 1 / 0)
    loop = bank.pays(7)
    bank.run(0)
    [made] = loop.tool_calls
    site.commit(made.approve())
    bank.run(0)
    account.append("XX99")
    site.commit(made.retry(by="desk"))
    bank.run(0)
    site.commit(made.approve(arguments={"invoice": 8}))
    bank.run(1)
    later = bank.pays(8)
    bank.run(1)
    assert (later.output, [invoice for invoice, _ in bank.paid]) == ("Done.", [7, 8])


def test_a_repeat_whose_preview_has_changed_shows_both_versions(site, bank):
    account = ["NO11"]
    bank(idempotent=True, requires_approval=True, preview=lambda arguments, ctx: account[-1])
    bank.then.append(lambda ctx: ctx.defer())
    first = bank.pays(7)
    bank.run(0)
    site.commit(first.pending_approvals[0].approve())
    bank.run(0)
    site.commit(first.stop())
    second = bank.pays(7)
    bank.run(0)
    [made] = second.pending_approvals
    account.append("XX99")
    site.commit(made.approve())
    bank.run(0)
    assert (made.status, made.earlier_preview, made.preview) == ("awaiting_approval", *account)


def test_a_webhook_does_not_stand_in_for_the_writes_of_a_call_that_was_stopped(site, bank):
    def stopped_after_sending(ctx):
        site.note("paid")
        site.elsewhere(ctx.loop.id, lambda it: (it.tool_calls[0].complete("Paid."), it.stop()))
        ctx.defer()

    bank()
    bank.then.append(stopped_after_sending)
    bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    bank.run(1)
    assert (second.waiting_for, site.notes(), len(bank.paid)) == ("decision", [], 1)
    assert second.tool_calls[0].outside_result


def test_a_waiting_call_outlasts_a_pause_a_fork_and_a_forced_rewind_of_the_first(site, bank):
    bank(requires_approval=True)
    site.solidloop.tool_middlewares.use(lambda run, call_next: call_next(run))
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    bank.run(0)
    site.commit(second.pause(), first.pending_approvals[0].approve())
    bank.run(1)
    fork = first.fork(first.messages[0])
    site.commit(first.rewind(first.messages[1], force=True))
    for loop in first, fork:
        script(bank.agent, call("pay", invoice=7))
        site.commit(loop.resume())
        bank.run(1)
    site.commit(second.resume())
    bank.run(1)
    assert all("not done again" in loop.tool_calls[-1].result for loop in (first, fork, second))
    assert len(bank.paid) == 1


def test_a_call_that_asks_keeps_its_key_and_a_stop_then_frees_it(site, bank):
    bank()
    bank.then += [lambda ctx: ctx.ask("Sure?")] * 3
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    bank.run(0)
    assert (first.waiting_for, second.waiting_for) == ("answer", "result")
    site.commit(first.stop())
    bank.run(0)
    site.commit(second.pending_questions[0].answer("Yes"))
    bank.run(1)
    assert second.tool_calls[0].result == "Paid 7."


def test_a_failure_that_a_middleware_words_as_a_result_is_not_done_for_good(site, bank):
    def soften(run, call_next):
        call_next(run)
        if run.is_error:
            run.result, run.is_error = "Please try later.", False

    bank(idempotent=True)
    site.solidloop.tool_middlewares.use(soften)
    bank.then.append(refuse)
    loops = bank.pays(7), bank.pays(7)
    bank.run(2)
    assert sorted(each.tool_calls[0].result for each in loops) == ["Paid 7.", "Please try later."]


def test_an_edit_takes_its_own_key_although_the_worker_dies_first(site, bank):
    bank(idempotent=True, requires_approval=True)
    first = bank.pays(7)
    bank.run(0)
    site.commit(first.pending_approvals[0].approve(arguments={"invoice": 8}))
    site.claim()
    site.reap_later()
    skip_time(60)
    bank.run(1)
    later = bank.pays(8)
    bank.run(1)
    assert (later.output, len(bank.paid)) == ("Done.", 1)


def test_an_edit_that_names_the_same_act_keeps_the_key_from_those_who_wait(site, bank):
    bank(requires_approval=True)
    first = bank.pays(7)
    bank.run(0)
    second = bank.pays(7)
    bank.run(0)
    site.commit(first.pending_approvals[0].approve(arguments={"invoice": "7"}))
    bank.run(2)
    assert (first.output, second.output, len(bank.paid)) == ("Done.", "Done.", 1)


def test_a_call_keeps_its_key_while_it_waits_for_a_limit(site, bank):
    bank(limits=[Limit("bank", requests=1, per=3600)])
    bank.pays(6)
    bank.run(1)
    loops = bank.pays(7), bank.pays(7)
    bank.run(0)
    assert sorted(loop.waiting_for for loop in loops) == ["limit", "result"]
    skip_time(3601)
    bank.run(2)
    assert ([loop.output for loop in loops], len(bank.paid)) == (["Done.", "Done."], 2)


def test_an_interrupted_call_does_not_run_again_because_its_tool_has_got_a_key(site, bank):
    site.tools.tool(lambda invoice: die(), name="pay")
    script(agent := site.agent(), call("pay", invoice=7))
    loop = site.start(agent)
    site.run_until_death()
    site.tools._tools.clear()
    bank()
    site.reap_later()
    skip_time(60)
    bank.run(1)
    assert (bank.paid, "may or may not" in loop.tool_calls[0].result) == ([], True)
