"""Messages sent to a loop that exists."""

from datetime import timedelta

import httpx
import pytest

from flask_solidloop import CallContext, Loop, Message
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die, said, sent


def texts(loop):
    return [text for _, text in said(loop)]


def test_a_message_sent_during_a_tool_follows_its_result(site):
    @site.tools.tool
    def act(ctx: CallContext) -> str:
        site.elsewhere(ctx.loop.id, lambda loop: loop.send("From outside"))
        assert ctx.loop.send("From inside").id
        return "ok"

    agent = site.agent()
    model = script(agent, call("act"), "Done.")
    site.run(agent)
    assert sent(model.requests[1])[2:] == [
        ("tool", "ok"),
        ("user", "From outside"),
        ("user", "From inside"),
    ]


def test_a_message_that_a_dying_tool_committed_is_delivered(site):
    @site.tools.tool(if_interrupted="report")
    def act(ctx: CallContext):
        site.commit(ctx.loop.send("Kept"))
        die()

    agent = site.agent()
    script(agent, call("act"), "Done.")
    loop = site.start(agent)
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert texts(loop)[-2:] == ["Kept", "Done."]


def test_a_loop_with_a_message_due_does_not_complete(site):
    ended = []
    agent = site.agent(on_finished=lambda self: ended.append(self.loop.output))
    loop = site.start(agent)
    loop_id = loop.id
    script(agent, lambda _: site.elsewhere(loop_id, lambda it: it.send("Also")) and "One.", "Two.")
    run_jobs()
    assert (texts(loop), ended) == (["Hello", "One.", "Also", "Two."], ["Two."])


def test_a_send_that_holds_the_lock_beats_completion(site, model):
    answer = Gate()
    model.says([answer, "One."], "Two.")
    site.worker()
    loop = site.start(site.agent(provider=model.provider()))
    answer.reached()
    loop.send("Also")
    answer.open()
    site.until_blocked()
    site.commit()
    assert texts(loop.wait(30)) == ["Hello", "One.", "Also", "Two."]


def test_a_completion_that_holds_the_lock_is_reopened_by_the_send(site):
    completing = Gate()

    def on_status(self, previous):
        if self.loop.status == "completed":
            completing.wait()

    agent = site.agent(on_status=on_status)
    script(agent, "One.", "Two.")
    site.worker()
    loop = site.start(agent)
    completing.reached()
    sending = site.meanwhile(lambda key: site.db.session.get(Loop, key).send("Also"), loop.id)
    site.until_blocked()
    completing.open()
    sending.result()
    assert texts(loop.wait(30)) == ["Hello", "One.", "Also", "Two."]


def test_a_cancel_that_holds_the_lock_beats_the_drain(site):
    agent = site.agent()
    script(agent, "Hi.")
    loop = site.start(agent)
    message = loop.send("Withdrawn")
    site.commit()
    assert message.cancel() is True
    site.worker()
    site.until_blocked()
    site.commit()
    assert texts(loop.wait(30)) == ["Hello", "Hi."]
    assert (message.status, message.cancel()) == ("cancelled", True)


def test_a_drain_that_holds_the_lock_beats_the_cancel(site):
    draining = Gate()
    agent = site.agent(on_message=lambda self, message: message.text == "Late" and draining.wait())
    script(agent, "Hi.")
    loop = site.start(agent)
    message = loop.send("Late")
    site.commit()
    site.worker()
    draining.reached()
    cancelling = site.meanwhile(lambda key: site.db.session.get(Message, key).cancel(), message.id)
    site.until_blocked()
    draining.open()
    assert cancelling.result() is False
    assert texts(loop.wait(30)) == ["Hello", "Late", "Hi."]


@pytest.mark.parametrize("trouble", [httpx.Response(503), die], ids=["retry", "reclaim"])
def test_steering_is_delivered_once_across_a_retried_turn(site, trouble):
    agent = site.agent()
    model = script(agent, trouble, "Done.")
    loop = site.start(agent)
    site.commit(loop.send("Steer"))
    site.run_until_death() if trouble is die else run_jobs()
    site.reap_later()
    run_jobs()
    assert [sent(request) for request in model.requests] == [said(loop)[:2]] * 2
    assert texts(loop) == ["Hello", "Steer", "Done."]


def test_a_key_sends_once(site):
    loop = site.start(site.agent())
    assert loop.send("Paid", key="evt_1") is loop.send("Paid again", key="evt_1")
    assert [message.text for message in loop.pending_messages] == ["Paid"]


def test_a_message_waits_on_a_paused_loop_and_a_stop_withdraws_it(site):
    loop = site.start(site.agent())
    loop.pause()
    message = loop.send("Waiting")
    site.commit()
    run_jobs()
    assert (loop.status, loop.pending_messages) == ("paused", [message])
    site.commit(loop.stop())
    assert (loop.pending_messages, message.status) == ([], "cancelled")


def test_a_future_message_changes_no_status_until_its_time(site):
    agent = site.agent()
    script(agent, "Hi.", "Now.", "Reminded.")
    loop = site.start(agent)
    site.commit(loop.send("Remind", at=timedelta(days=1)))
    run_jobs()
    site.commit(loop.send("Sooner"))
    run_jobs()
    assert (loop.status, len(loop.pending_messages)) == ("completed", 1)
    skip_time(timedelta(days=1))
    run_jobs()
    assert texts(loop) == ["Hello", "Hi.", "Sooner", "Now.", "Remind", "Reminded."]


def test_a_send_reopens_a_failed_loop_and_what_was_pending_does_not(site):
    agent = site.agent()
    loop = site.start(agent)
    loop_id = loop.id
    script(
        agent,
        lambda _: site.elsewhere(loop_id, lambda it: it.send("During")) and httpx.Response(400),
        "Done.",
    )
    run_jobs()
    assert loop.status == "failed"
    site.commit(loop.send("After"))
    run_jobs()
    assert (texts(loop), loop.error) == (["Hello", "During", "After", "Done."], None)
