"""`ctx.ask`, `ctx.progress`, `defer(otherwise=)` and `approval_timeout`."""

from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from flask_solidloop import CallContext, InvalidTransition, Unanswered
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.model import Gate


class Slot(BaseModel):
    day: date

    @field_validator("day")
    @classmethod
    def is_a_weekday(cls, day):
        if day.weekday() > 4:
            raise ValueError("We do not deliver at weekends.")
        return day


def asking(site, tool, *, after=("Done.",), settings=None, **options):
    site.tools.tool(tool, name="work", **options)
    agent = site.agent(**settings or {})
    script(agent, call("work"), *after)
    return site.run(agent)


def answer(site, loop, value):
    site.commit(loop.pending_questions[0].answer(value, by="user"))
    run_jobs()


def test_a_tool_asks_twice_with_one_approval_one_attempt_and_one_write(site):
    def work(ctx: CallContext):
        site.note(f"attempt {ctx.attempt}")
        slot = ctx.ask("When?", Slot)
        return f"{slot.day:%d} {ctx.ask('Where?', Literal['home', 'work'])}"

    asked = []
    hook = {"on_question": lambda self, it: asked.append(it.question.message)}
    loop = asking(site, work, requires_approval=True, settings=hook)
    site.commit(loop.pending_approvals[0].approve(by="desk"))
    run_jobs()
    [made] = loop.wait(0).pending_questions
    assert (loop.waiting_for, site.notes(), site.jobs()) == ("answer", [], [])
    [update] = loop.stream(include="questions")
    assert (update.data["message"], update.data["schema"]) == ("When?", Slot.model_json_schema())

    with pytest.raises(ValueError, match="day: 'soon' is not a 'date'"):
        made.answer({"day": "soon"})
    answer(site, loop, {"day": "2027-01-02"})
    assert "weekends" in made.question.error
    answer(site, loop, Slot(day=date(2027, 1, 4)))
    answer(site, loop, "home")
    site.commit(made.answer("home"))
    with pytest.raises(InvalidTransition):
        made.answer("work")
    assert (made.result, made.attempts, made.decided_by) == ("04 home", 1, "desk")
    site.commit(site.solidloop.erase(site.add(site.Customer()), names=["user"]))
    assert made.answered_by == "[erased]"
    assert (site.notes(), asked) == (["attempt 1"], ["When?", "When?", "Where?"])


def test_an_answer_does_not_count_for_a_question_that_has_changed(site):
    prices = [5, 50, 50]

    def work(ctx: CallContext):
        return ctx.ask(f"Pay {prices.pop(0)}?", bool)

    loop = asking(site, work)
    answer(site, loop, True)
    assert loop.pending_questions[0].question.message == "Pay 50?"
    answer(site, loop, False)
    assert loop.tool_calls[0].result == "false"


@pytest.mark.parametrize(
    ("end", "why"),
    [
        (lambda loop: loop.pending_questions[0].decline(), "declined"),
        (lambda loop: skip_time(61), "in time"),
        (lambda loop: loop.send("Never mind."), "wrote a message instead"),
    ],
)
def test_a_question_that_gets_no_answer_raises_in_the_tool(site, end, why):
    def work(ctx: CallContext):
        try:
            return ctx.ask("When?", timeout=60)
        except Unanswered as error:
            return f"Caught: {error}"

    loop = asking(site, work)
    site.commit(end(loop))
    run_jobs()
    assert (why in loop.tool_calls[0].result, loop.output) == (True, "Done.")


def test_a_message_to_the_parent_ends_its_childs_question(site):
    @site.tools.tool
    def work(ctx: CallContext):
        return ctx.ask("When?")

    child = site.agent("Child")
    parent = site.agent(mcps=[child.as_tool("Help.")])
    script(parent, call("child", task="Go."), "Done.")
    script(child, call("work"), "No answer.")
    loop = site.run(parent)
    assert (loop.waiting_for, len(loop.pending_questions)) == ("answer", 1)
    site.commit(loop.send("Never mind."))
    run_jobs()
    assert (loop.output, loop.children[0].tool_calls[0].status) == ("Done.", "failed")


@pytest.mark.parametrize("is_cut_short", [True, False])
def test_a_deferral_with_otherwise_is_a_sleep_that_a_webhook_can_cut_short(site, is_cut_short):
    def work(ctx: CallContext):
        ctx.defer(3600, otherwise="No news.")

    [made] = asking(site, work).tool_calls
    site.commit(made.complete("News.")) if is_cut_short else skip_time(3601)
    run_jobs()
    site.commit(made.complete("News."))
    assert (made.status, made.result) == ("completed", "News." if is_cut_short else "No news.")
    assert bool(made.outside_result) != is_cut_short


def test_an_approval_that_nobody_decides_is_rejected(site):
    timeout = {"approval_timeout": 60}
    [made] = asking(site, lambda: 1, requires_approval=True, settings=timeout).tool_calls
    skip_time(61)
    run_jobs()
    assert (made.status, made.result) == ("rejected", "Nobody approved the call in time.")


def test_a_childs_progress_reaches_viewers_who_ask_and_is_not_kept(site, model):
    gate = Gate()

    @site.tools.tool
    def work(ctx: CallContext):
        ctx.progress("Booking", done=1, total=2)
        gate.wait()

    child = site.agent("Child", provider=model.provider())
    model.says(call("child", task="Go."), call("work"), "Booked.", "Done.")
    loop = site.start(site.agent(provider=model.provider(), mcps=[child.as_tool("Help.")]))
    site.worker()
    updates = loop.stream(include="progress")
    report = next(updates).data
    gate.open()
    assert (report["message"], report["done"], report["total"]) == ("Booking", 1, 2)
    assert list(updates) == []
    site.solidloop.reap()
    assert site.sql("SELECT * FROM solid_loop.live_progress") == []
