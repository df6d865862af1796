"""Controls, decisions, deaths and reaps in any order. The history is valid after each."""

import os
from collections import Counter, deque
from contextlib import suppress
from datetime import timedelta
from itertools import count

import httpx
import sqlalchemy as sa
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from flask_solidloop import (
    CallContext,
    Compaction,
    Hold,
    InvalidTransition,
    Loop,
    Message,
    ToolCall,
)
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.site import Died, die

WHICH = st.integers(0, 7)
CALLS = st.lists(
    st.sampled_from(["book", "book", "refund", "order", "crash", "child", "pay", "ask"]),
    min_size=1,
    max_size=3,
)
REPLIES = st.one_of(CALLS, CALLS, CALLS, st.sampled_from(["Done.", "Hold.", 503, 400, die]))
CONTROLS = [Loop.pause, Loop.resume, Loop.resume, Loop.stop, Loop.freeze, Loop.unfreeze]
DECISIONS = [
    ToolCall.approve,
    ToolCall.retry,
    lambda made: made.reject("No."),
    lambda made: made.complete("Settled."),
    lambda made: made.complete("Settled.", by="desk"),
    lambda made: made.fail("Lost."),
    lambda made: made.answer("Yes."),
    ToolCall.decline,
]


def pick(items, which):
    return items[which % len(items)]


def build(site, replies):
    def book(ctx: CallContext) -> str:
        site.note(f"call {ctx.tool_call.id}")
        return "Booked. " * 50

    def order(ctx: CallContext):
        ctx.defer(timeout=7200)

    def crash(ctx: CallContext) -> str:
        book(ctx)
        return die() if ctx.attempt == 1 else "Booked."

    def ask(ctx: CallContext) -> str:
        return book(ctx) + ctx.ask("Sure?", timeout=7200)

    def check_output(self, output):
        if output == "Hold.":
            raise Hold("Look.")

    def answer(body):
        check_pairing(body["messages"])
        if body["messages"][-1]["content"].startswith("<transcript>") or not replies:
            return "Done."
        reply = replies.popleft()
        if isinstance(reply, list):
            return [call(name, task="Help") if name == "child" else call(name) for name in reply]
        return (
            httpx.Response(reply)
            if isinstance(reply, int)
            else reply()
            if callable(reply)
            else reply
        )

    for tool in book, order, ask:
        site.tools.tool(tool)
    site.tools.tool(crash, if_interrupted="ask")
    site.tools.tool(book, name="refund", requires_approval=True)
    site.tools.tool(book, name="pay", key=lambda *_: "the invoice")
    agent = site.agent(
        "Child",
        compaction=Compaction(at_tokens=500),
        check_output=check_output,
        on_message=lambda self, message: site.note(f"message {message.id}"),
    )
    agent.mcps = [site.tools, agent.as_tool("Delegate.")]
    script(agent, *[answer] * 100_000)
    return agent


def is_done(loop):
    """A child that has failed stays so, since its parent has been told."""
    has_ended = loop.status.has_ended if loop.parent_id else loop.status in ("completed", "stopped")
    return has_ended and not loop.pending_messages


def check_pairing(messages):
    """What every provider demands: the calls' results come next, in order, and nowhere else."""
    owed = []
    for message in messages:
        assert message.get("tool_call_id") == (owed.pop(0) if owed else None)
        owed += [made["id"] for made in message.get("tool_calls", [])]
    assert not owed


def machine(site, agent, replies):
    class Loops(RuleBasedStateMachine):
        @initialize(scripted=st.lists(REPLIES, min_size=3, max_size=8))
        def start(self, scripted):
            site.db.session.remove()
            site.sql("DELETE FROM solid_loop.loops; DELETE FROM dramatiq.queue; DELETE FROM note")
            site.sql("DELETE FROM solid_loop.business_keys")
            replies.clear()
            replies.extend(scripted)
            self.numbers, self.sent, self.cancelled = count(), [], set()
            self.claimed, self.rung = [], []
            self.root = site.start(agent)

        def all(self, model, *where):
            return site.db.session.scalars(sa.select(model).where(*where).order_by(model.id)).all()

        def attempt(self, change):
            with suppress(InvalidTransition):
                site.commit(change())
            site.db.session.rollback()

        @precondition(lambda self: site.jobs())
        @rule(which=WHICH, steps=st.integers(0, 4))
        def work(self, which, steps):
            """Claims a step and follows its hand-offs, leaving the last one in flight."""
            self.rung.append(pick(site.jobs(), which))
            if step := site.claim(self.rung[-1]):
                self.run(step, steps)

        def run(self, step, steps):
            with suppress(Died):
                for _ in range(steps):
                    if not (claim := step.run(site.executor.claimant)):
                        return
                    step = site.executor.step_for(claim)
                self.claimed.append(step)

        @precondition(lambda self: self.claimed)
        @rule(which=WHICH, steps=st.integers(1, 3))
        def finish_perhaps_late(self, which, steps):
            self.run(self.claimed.pop(which % len(self.claimed)), steps)

        @precondition(lambda self: self.rung)
        @rule(which=WHICH)
        def redeliver(self, which):
            assert site.claim(pick(self.rung, which)) is None

        @rule(loses_jobs=st.booleans())
        def reap_later(self, loses_jobs):
            if loses_jobs:
                site.sql("DELETE FROM dramatiq.queue")
            site.reap_later()

        @rule(which=WHICH, control=st.sampled_from(CONTROLS))
        def control(self, which, control):
            self.attempt(lambda: control(pick(self.all(Loop), which)))

        @rule(which=WHICH, force=st.booleans())
        def rewind(self, which, force):
            if shown := self.all(
                Message, ~Message.hidden, Message.role != "tool", Message.position > 0
            ):
                message = pick(shown, which)
                self.attempt(lambda: message.loop.rewind(message, force=force))

        @rule(which=WHICH, at=st.sampled_from([None, None, timedelta(minutes=30)]))
        def send(self, which, at):
            text, loop = f"Steer {next(self.numbers)}", pick(self.all(Loop), which)
            self.attempt(lambda: [loop.send(text, at=at), self.sent.append(text)])

        @precondition(lambda self: self.sent)
        @rule(which=WHICH)
        def cancel(self, which):
            [message] = self.all(Message, Message.text == pick(self.sent, which))
            if message.cancel():
                self.cancelled.add(message.text)
            assert (message.position is None) == (message.text in self.cancelled)
            site.commit()

        @precondition(lambda self: self.all(ToolCall, ToolCall.finished_at.is_(None)))
        @rule(which=WHICH, decision=st.sampled_from(DECISIONS))
        def decide(self, which, decision):
            made = pick(self.all(ToolCall, ToolCall.finished_at.is_(None)), which)
            self.attempt(lambda: decision(made))

        @invariant()
        def history_is_valid(self):
            site.check()
            steering = self.all(Message, Message.text.startswith("Steer"))
            assert [message.text for message in steering] == self.sent
            assert all(m.status == "cancelled" for m in steering if m.text in self.cancelled)
            rewound = self.all(Message, Message._hidden_in_revision.is_not(None))
            notes = Counter(site.notes()) - Counter(f"message {each.id}" for each in rewound)
            visible = [f"message {message.id}" for message in self.all(Message, ~Message.hidden)]
            done = self.all(ToolCall, ToolCall.status == "completed", ToolCall.name != "child")
            ran = [made for made in done if (made.result or "").startswith("Booked.")]
            assert sum(made.name == "pay" for made in ran) <= 1
            booked = [f"call {made.id}" for made in ran]
            assert notes == Counter(visible + booked)

        def teardown(self):
            """Whatever has happened, people and workers can bring every loop to its end."""
            replies.clear()
            for _ in range(30):
                loops = self.all(Loop)
                if all(map(is_done, loops)):
                    run_jobs()  # It raises what the model has found wrong.
                    return site.check()
                for loop in loops:
                    self.attempt(loop.unfreeze)
                    self.attempt(loop.resume)
                for made in self.all(ToolCall, ToolCall.finished_at.is_(None)):
                    self.attempt(made.retry if made.status == "interrupted" else made.approve)
                site.reap_later()
                with suppress(Died):
                    run_jobs()
            raise AssertionError([(it.status, it.waiting_for, it.error) for it in loops])

    return Loops


def test_no_order_of_events_spoils_a_history(site):
    replies = deque()
    run_state_machine_as_test(
        machine(site, build(site, replies), replies),
        settings=settings(
            max_examples=int(os.environ.get("SOLIDLOOP_EXAMPLES", 15)),
            stateful_step_count=25,
            derandomize=True,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
