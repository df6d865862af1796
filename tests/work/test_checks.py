"""`check_input`, `check_output` and `on_output`."""

import json

import httpx
import pytest
from pydantic import BaseModel

from flask_solidloop import Compaction, Hold, Provider, Refuse, Reply, Revise
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate
from tests.harness.site import die, said, sent

EVERYTHING = ("text", "reasoning", "tools", "answers", "status", "questions", "progress")


class Booking(BaseModel):
    total: int


def refuse_abuse(self, message):
    if "ABUSE" in message.text:
        raise Refuse("I cannot help.")


def vet(self, output):
    for word, verdict in ("revise", Revise), ("refuse", Refuse), ("hold", Hold):
        if word in str(output):
            raise verdict(f"Because of the {word[0].upper()}.")


def streamed(loop):
    return json.dumps([update.data for update in loop.stream(include=EVERYTHING)])


def test_a_refused_message_is_answered_and_reaches_no_request_summary_or_fork(site):
    agent = site.agent(check_input=refuse_abuse, compaction=Compaction(at_tokens=200))
    model = script(agent, "Hi. " * 300, "A summary.", "Bye.", "In the fork.")
    loop = site.run(agent)
    site.commit(loop.send("ABUSE"))
    run_jobs()
    assert (loop.status, loop.output, len(model.requests)) == ("completed", "I cannot help.", 1)
    fork = loop.fork(loop.messages[-1])
    site.commit(loop.send("Thanks"))
    run_jobs()
    agent.compaction = None
    site.commit(fork.send("And?"), fork.resume())
    run_jobs()

    assert (loop.output, fork.output) == ("Bye.", "In the fork.")
    assert "ABUSE" not in json.dumps(model.requests)
    assert [role for role, _ in sent(model.requests[-1])] == ["user", "assistant", "user"]
    assert not [each for each in site.all_messages(fork) if "ABUSE" in each.text]
    [kept] = [each for each in site.all_messages(loop) if "ABUSE" in each.text]
    assert (kept.hidden, kept.error) == (True, "check_input refused a message: I cannot help.")


@pytest.mark.parametrize("texts", [["ABUSE", "Fine"], ["Fine", "ABUSE", "ABUSE too"]])
def test_the_messages_beside_a_refused_one_are_answered(site, texts):
    agent = site.agent(check_input=refuse_abuse)
    model = script(agent, "Done.")
    loop = agent.start(texts[0])
    site.commit(*map(loop.send, texts[1:]))
    run_jobs()
    assert (loop.output, sent(model.requests[0])) == ("Done.", [("user", "Fine")])


def test_a_fork_checks_what_its_original_had_not(site):
    loop = site.start(site.agent(check_input=refuse_abuse), "ABUSE")
    fork = loop.fork(loop.messages[0])
    site.commit(fork.resume())
    run_jobs()
    assert said(fork) == said(loop) == [("assistant", "I cannot help.")]


def test_a_refused_message_does_not_start_stopped_work_again(site):
    loop = site.start(site.agent(check_input=refuse_abuse), "Refund it all")
    site.commit(loop.stop(), loop.send("ABUSE"))
    run_jobs()
    assert loop.output == "I cannot help."


def test_a_check_that_raises_lets_nothing_through(site):
    loop = site.run(site.agent(check_input=lambda self, message: 1 / 0))
    assert (loop.status, loop.reason) == ("failed", "exception")


def test_typed_agents_fail_on_a_refusal_and_checks_never_see_corrections(site):
    seen = []

    def check_input(self, message):
        seen.append(message.text)
        refuse_abuse(self, message)

    def check_output(self, booking):
        seen.append(booking)
        raise Refuse("No.")

    agent = site.agent(output_type=Booking, check_input=check_input, check_output=check_output)
    script(agent, "not JSON", {"total": 3})
    loops = [site.run(agent, "ABUSE"), site.run(agent, "Book")]
    assert [(each.status, each.reason) for each in loops] == [("failed", "refused")] * 2
    assert seen == ["ABUSE", "Book", Booking(total=3)]


def test_only_text_that_has_passed_reaches_viewers(site):
    site.tools.tool(lambda: "Seen.", name="look")
    outputs = []
    agent = site.agent(check_output=vet, on_output=lambda self, output: outputs.append(output))
    passed = Reply("Good.", reasoning="SECRET thoughts")
    model = script(agent, ["SECRET aside", call("look")], "SECRET revise", passed, "SECRET refuse")
    loop = site.run(agent)
    assert sent(model.requests[-1])[-1][1].startswith("Because of the R.")
    assert [m.text for m in loop.messages if m.is_withheld] == ["SECRET aside", "SECRET revise"]
    assert "Good." in streamed(loop)
    assert "SECRET" not in streamed(loop)
    site.commit(loop.send("More"))
    run_jobs()
    assert "SECRET" not in streamed(loop)
    assert outputs == ["Good.", "Because of the R."]


def test_live_text_is_held_even_if_its_worker_dies_in_the_check(site, model):
    verdicts = [die, lambda: None]
    agent = site.agent(provider=model.provider(), check_output=lambda *_: verdicts.pop(0)())
    model.says("SECRET", ["Good", gate := Gate(), "."])
    loop = site.start(agent)
    site.run_until_death()
    site.reap_later()
    skip_time(60)
    site.worker()
    gate.reached()
    site.until(lambda: site.sql("SELECT 1 FROM solid_loop.live_text"))
    updates = loop.stream(include=("text", "status"))
    assert next(updates).event == "status"
    gate.open()
    assert [each.data["text"] for each in updates if each.event == "text"] == ["Good."]


def test_endless_revisions_fail_the_loop(site):
    agent = site.agent(check_output=vet)
    script(agent, *["revise"] * 4)
    assert site.run(agent).reason == "invalid_output"


def test_a_held_answer_is_released_unchanged_with_no_new_request(site):
    told, outputs = [], []
    agent = site.agent(
        check_output=vet,
        on_approval_needed=lambda self, it: told.append(it.preview),
        on_output=lambda self, output: outputs.append(output),
    )
    script(agent, "SECRET hold")
    loop = site.run(agent)
    [held] = loop.pending_approvals
    assert (loop.waiting_for, told) == ("approval", ["Because of the H.\n\nSECRET hold"])
    assert (said(loop), outputs, held.is_answer) == ([("user", "Hello")], [], True)
    assert "SECRET" not in streamed(loop)
    with pytest.raises(ValueError, match="cannot be edited"):
        held.approve(arguments={"text": "Other"})

    site.commit(held.approve(by="desk"))
    run_jobs()
    assert [loop.output] == outputs == ["SECRET hold"]
    assert "SECRET hold" in streamed(loop)
    fork = loop.fork(loop.messages[-1])
    site.commit(fork.resume())
    run_jobs()
    assert fork.output == "SECRET hold"


@pytest.mark.parametrize("is_rejected", [True, False])
def test_a_held_answer_that_is_rejected_or_times_out_is_revised(site, is_rejected):
    agent = site.agent(check_output=vet, approval_timeout=60)
    model = script(agent, "SECRET hold", "Good.")
    loop = site.run(agent)
    site.commit(loop.pending_approvals[0].reject("Too bold.")) if is_rejected else skip_time(61)
    run_jobs()
    _, answer, correction = sent(model.requests[-1])
    assert answer == ("assistant", "SECRET hold")
    assert ("Too bold." if is_rejected else "Nobody approved the answer in time.") in correction[1]
    assert loop.output == "Good."
    assert "SECRET" not in streamed(loop)


def test_a_stop_drops_a_held_answer(site):
    agent = site.agent(check_output=vet)
    script(agent, "hold")
    loop = site.run(agent)
    site.commit(loop.stop())
    assert (said(loop), loop.pending_approvals) == ([("user", "Hello")], [])


def test_on_output_sees_both_answers_when_a_message_comes_in_the_last_turn(site):
    agent = site.agent(output_type=Booking, on_output=lambda self, it: site.note(str(it.total)))

    def first(request):
        site.elsewhere(loop_id, lambda loop: loop.send("A second invoice"))
        return {"total": 1}

    script(agent, first, {"total": 2})
    loop_id = site.start(agent).id
    run_jobs()
    assert site.notes() == ["1", "2"]


@pytest.mark.parametrize("goes_on_by", ["resume", "send"])
def test_on_output_that_raised_runs_again_when_the_loop_goes_on(site, goes_on_by):
    divisors = [0, 1, 1]

    def on_output(self, output):
        site.note(output)
        1 / divisors.pop(0)

    agent = site.agent(on_output=on_output)
    answers = ["One"] if goes_on_by == "resume" else ["One", "Two"]
    script(agent, *answers)
    loop = site.run(agent)
    assert (loop.reason, site.notes()) == ("hook_error", [])
    site.commit(loop.resume() if goes_on_by == "resume" else loop.send("More"))
    run_jobs()
    assert (loop.status, site.notes()) == ("completed", answers)


@pytest.mark.parametrize("text", ["SECRET revise", "SECRET hold"])
@pytest.mark.parametrize("control", ["fork", "rewind"])
def test_no_fork_or_rewind_makes_a_withheld_answer_the_output(site, control, text):
    agent = site.agent(check_output=vet, approval_timeout=60)
    script(agent, text, "Good.", "Better.")
    loop = site.run(agent)
    skip_time(61)
    run_jobs()
    _, withheld, correction, _ = loop.messages
    loop = loop.fork(withheld) if control == "fork" else loop.rewind(correction) or loop
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Better."


def test_a_parent_gets_a_childs_held_answer_once_released_and_no_middleware_sees_the_hold(site):
    seen = []
    site.solidloop.tool_middlewares.use(lambda run, then: (then(run), seen.append(run.result)))
    child = site.agent("Writer", check_output=vet)
    parent = site.agent(mcps=[child.as_tool("Write.")])
    script(child, "SECRET revise", "To hold")
    model = script(parent, call("writer", task="Write."), "Done.")
    loop = site.run(parent)
    assert (loop.waiting_for, seen) == ("approval", [])
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    assert (loop.output, seen) == ("Done.", ["To hold"])
    assert "SECRET" not in json.dumps(model.requests)


def test_on_output_runs_once_although_the_loop_is_paused_as_it_answers(site):
    agent = site.agent(
        check_output=lambda self, output: self.loop.pause(),
        on_output=lambda self, output: site.note(output),
    )
    script(agent, "One")
    loop = site.run(agent)
    site.commit(loop.resume())
    run_jobs()
    assert (loop.output, site.notes()) == ("One", ["One"])


def test_a_process_without_the_agent_does_not_complete_a_loop_that_owes_on_output(site):
    divisors = [0, 1]
    agent = site.agent(on_output=lambda self, output: (site.note(output), 1 / divisors.pop(0)))
    script(agent, "One")
    loop = site.run(agent)
    del site.runtime.agents[agent.name]
    site.commit(loop.resume())
    site.runtime.agents[agent.name] = agent
    run_jobs()
    assert (loop.output, site.notes()) == ("One", ["One"])


def test_a_fallbacks_answer_is_checked(site):
    spare = Provider("spare", base_url="http://model.test/v1")
    agent = site.agent(check_output=vet, fallbacks=[spare], max_retries=0)
    model = script(agent, httpx.Response(503), "SECRET refuse")
    loop = site.run(agent)
    assert (model.requests[-1]["model"], loop.output) == ("spare", "Because of the R.")
    assert "SECRET" not in streamed(loop)
