import json
import os
import pty
import re
import signal
import subprocess
import sys
from datetime import UTC
from typing import Literal

import pytest
import sqlalchemy as sa
from pydantic import BaseModel

from flask_solidloop import CallContext, Hold, Loop, Refuse, ToolError
from flask_solidloop.cli.terminal import Terminal
from flask_solidloop.jobs import loop_worker
from flask_solidloop.testing import call, script
from tests.harness.model import Gate
from tests.harness.processes import ROOT, Workers
from tests.harness.waiting import until


def run(site, *arguments, **options):
    site.db.session.rollback()
    runner = site.app.test_cli_runner()
    return runner.invoke(args=["solidloop", "run", *arguments], catch_exceptions=False, **options)


def newest(site):
    return site.fresh(site.db.session).scalar(sa.select(Loop).order_by(Loop.id.desc()))


def test_it_runs_with_no_worker_and_leaves_other_loops_alone(site):
    @site.tools.tool
    def find_order(number: int) -> str:
        if number == 2:
            raise ToolError("No such order.")
        return "Shipped."

    checker = site.agent("Checker")
    agent = site.agent(
        mcps=[site.tools, checker.as_tool("Check.")], on_finished=lambda self: site.note("told")
    )
    other = site.start(agent)
    calls = [call("find_order", number=1), call("find_order", number=2), call("checker", task="Go")]
    with script(agent, calls, "It has shipped."), script(checker, "Checked."):
        result = run(site, "support", "Where is it?")

    assert (result.exit_code, result.stdout) == (0, "It has shipped.\n")
    for line in (
        '→ find_order {"number": 1}',
        "← find_order: Shipped.",
        "← find_order failed: No such order.",
        "← checker: Checked.",
        "Completed: 2 turns",
    ):
        assert line in result.stderr
    assert site.notes() == ["told"]
    assert site.fresh(other).status == "queued"
    assert [job.loop_id for job in site.jobs()] == [other.id]
    assert site.sql("SELECT * FROM solid_loop.workers") == []


def test_it_shows_a_run_that_a_worker_took(site, monkeypatch):
    monkeypatch.setattr(loop_worker, "THREADS", 0)
    agent = site.agent()
    site.worker()
    with script(agent, "From the worker."):
        result = run(site, "Support", "-", input="\ufeffRead\nthis.")
    assert (result.exit_code, result.stdout) == (0, "From the worker.\n")
    assert newest(site).messages[0].text == "Read\nthis."


def test_a_failure_a_pause_and_an_approval_say_why(site):
    site.tools.tool(lambda: "", name="refund", requires_approval=True)
    site.tools.tool(lambda: "", name="look")
    agent = site.agent(max_steps=1)
    site.agent("Broken", system_prompt=property(lambda self: 1 / 0))
    with script(agent, call("look"), call("refund")):
        results = [run(site, name, "Hi") for name in ("Support", "Support", "Broken")]
    assert [result.exit_code for result in results] == [3, 3, 1]
    assert "Paused (max_steps)" in results[0].stderr
    assert "Waiting (for approval)" in results[1].stderr
    assert "ZeroDivisionError" in results[2].stderr


@pytest.mark.parametrize("typed", ["customer:1", " Customer 1 ", "CUSTOMER #1", "customer: 1"])
def test_the_subject_is_a_row(site, typed):
    customer, agent = site.add(site.Customer(name="A")), site.agent()
    with script(agent, "Hello."):
        assert run(site, "Support", "Hi", "--subject", typed).exit_code == 0
    assert newest(site).subject == customer


def test_the_subject_may_be_text(site):
    with script(site.agent(), "Hello."):
        assert run(site, "Support", "Hi", "--subject", "text:guest:7").exit_code == 0
    assert newest(site).subject == "guest:7"


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["Suport", "Hi"], "Did you mean 'Support'"),
        (["Support", " "], "The message is empty"),
        (["Support", "-"], "not UTF-8"),
        (["Support", "Hi", "--subject="], "such as customer:42"),
        (["Support", "Hi", "--subject=42"], "such as customer:42"),
        (["Support", "Hi", "--subject=customers:1"], "Did you mean 'customer'"),
        (["Support", "Hi", "--subject=customer:x"], "has no row with the key 'x'"),
        (["Support", "Hi", f"--subject=customer:{10**30}"], "has no row"),
    ],
)
def test_mistakes_start_nothing(site, arguments, told):
    site.agent()
    result = run(site, *arguments, input="Hi".encode("utf-16"))
    assert (result.exit_code, newest(site)) == (2, None)
    assert told in result.stderr


def test_in_a_terminal_it_is_live_harmless_asks_and_pauses(site, model, tmp_path):
    gate, last = Gate(), Gate()
    escapes = "\x1b]0;owned\x07\x9b2J\r\u202e"
    model.says(
        [f"Partial{escapes}", gate, call("refund", number=1, note=escapes)], ["Refunded", last]
    )
    env = Workers("tests.live.shop", site.url, tmp_path, MODEL_URL=model.url).env
    command = [sys.executable, "-m", "flask", "--app", "tests.live.shop", "solidloop", "run"]
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    # A shell's background job, which this may be, inherits an ignored SIGINT.
    site.callback(
        signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler)
    )
    process = subprocess.Popen([*command, "Support", "Hi"], cwd=ROOT, env=env, **streams)
    site.callback(os.close, ours), site.callback(os.close, theirs)
    site.callback(process.wait), site.callback(process.kill)
    screen = bytearray()

    def expect(text):
        while text.encode() not in screen:
            screen.extend(os.read(ours, 4096))

    expect(r"Partial\x1b]0;owned\x07\x9b2J\u202e")
    gate.open()
    expect("Approve it?")
    site.commit(newest(site).send("Wait, not yet."))
    os.write(ours, b"y\n")
    expect("The user has written since: Wait, not yet.")
    os.write(ours, b"y\n")
    expect("Refunded")
    process.send_signal(signal.SIGINT)
    expect("is paused")

    assert process.wait(30) == 130
    assert not any(code in screen.decode() for code in ("\x1b]", "\x07", "\x9b", "\u202e"))
    until(last.hung_up.is_set)
    loop = newest(site)
    assert (loop.status, loop.tool_calls[0].status) == ("paused", "completed")
    assert loop.tool_calls[0].decided_by.endswith("(terminal)")


def test_a_terminal_shows_progress_and_asks_questions_previews_and_held_answers(site, monkeypatch):
    class Slot(BaseModel):
        place: Literal["home", "work"]
        floor: int = 0

    accounts = ["DE02", "DE02", "DE02", "DE01"]

    @site.tools.tool(
        requires_approval=True, preview=lambda *_: accounts.pop() if accounts else "DE02"
    )
    def move(ctx: CallContext):
        ctx.progress("Booking", done=1, total=2)
        until(lambda: any("Booking" in line for line in shown))
        return ctx.ask("Where?", Slot)

    def check_output(self, answer):
        raise Hold("Read it first.")

    shown, note = [], Terminal.note
    monkeypatch.setattr(Terminal, "note", lambda *args: (shown.append(args[1]), note(*args)))
    monkeypatch.setattr(sys.modules["flask_solidloop.cli.run"], "_is_interactive", lambda: True)
    script(site.agent(check_output=check_output), call("move"), "Moved.")
    result = run(site, "Support", "Hi", input="y\ny\nattic\n\n Work \n3\ny\n")
    assert (result.exit_code, result.stdout.split()[-1]) == (0, "Moved.")
    for text in (
        "approved as: DE01\nNow it is: DE02",
        "… Booking 1/2",
        "'attic' is not",
        "Read it first",
    ):
        assert text in result.stderr
    assert json.loads(newest(site).tool_calls[0].result) == {"place": "work", "floor": 3}


@pytest.mark.parametrize("is_interactive", [False, True])
def test_an_approval_says_when_it_runs_out(site, monkeypatch, is_interactive):
    site.tools.tool(lambda: "", name="refund", requires_approval=True)
    module = sys.modules["flask_solidloop.cli.run"]
    monkeypatch.setattr(module, "_is_interactive", lambda: is_interactive)
    script(site.agent(approval_timeout=3600), call("refund"))
    result = run(site, "Support", "Hi", input="")  # Nobody answers the prompt.
    [(at,)] = site.sql("SELECT expires_at FROM solid_loop.tool_calls")
    deadline = f"If nobody decides, refund is rejected at {at.astimezone(UTC):%F %T} UTC.\n"
    assert deadline + ("Approve it?" if is_interactive else "Loop ") in result.stderr


def test_a_rewind_names_the_finished_text_that_it_withdraws(site, model, monkeypatch):
    def rewind():
        until(lambda: "← look: Seen." in shown)
        [(loop_id,)] = site.sql("SELECT id FROM solid_loop.loops")
        site.elsewhere(loop_id, lambda loop: loop.rewind(loop.messages[0]))

    shown, note = [], Terminal.note
    monkeypatch.setattr(Terminal, "note", lambda *args: (shown.append(args[1]), note(*args)))
    site.tools.tool(lambda: "Seen.", name="look", read_only=True)
    site.agent(provider=model.provider())
    model.says(["Let me look.", call("look")], [rewind, "Never shown."])
    result = run(site, "Support", "Hi")
    assert (result.exit_code, result.stdout) == (3, "Let me look.\n")
    assert [line for line in shown if "withdrawn" in line] == [
        "This text was withdrawn: Let me look."
    ]


def test_a_refused_prompt_shows_the_refusal(site):
    def check_input(self, message):
        raise Refuse("I cannot help with that.")

    site.agent(check_input=check_input)
    result = run(site, "Support", "Hi")
    assert (result.exit_code, result.stdout) == (0, "I cannot help with that.\n")
    assert "Completed: 0 turns" in result.stderr


def test_a_hand_over_names_the_agent_that_goes_on(site):
    billing = site.agent("Billing")
    script(site.agent(mcps=[billing.as_tool("Bills.", hand_over=True)]), call("billing"))
    script(billing, "Billing here.")
    result = run(site, "Support", "Hi")
    assert (result.exit_code, result.stdout) == (0, "Billing here.\n")
    assert "← billing: The conversation has been handed over. You are Billing" in result.stderr


def test_a_call_that_its_business_key_answers_says_so(site):
    site.tools.tool(lambda: site.note("paid") or "Paid.", name="pay", key=lambda *_: "invoice:7")
    script(site.agent(), call("pay"), "Done.", call("pay"), "Done.")
    first, second = (run(site, "Support", "Hi") for _ in range(2))
    assert "← pay: Paid.\n" in first.stderr
    assert re.search(r"← pay: \[This was done earlier, .*\] Paid\.\n", second.stderr)
    assert site.notes() == ["paid"]


def test_it_waits_out_a_deferral_and_shows_what_came_instead(site):
    @site.tools.tool
    def track(ctx: CallContext):
        ctx.defer(0.2, otherwise="No news.")

    script(site.agent(), call("track"), "Nothing yet.")
    result = run(site, "Support", "Hi")
    assert (result.exit_code, result.stdout) == (0, "Nothing yet.\n")
    assert "← track: No news.\n" in result.stderr
