import pytest

from flask_solidloop import Loop
from flask_solidloop.store.queries import leases
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.site import die, said


def test_hooks_hear_each_message_and_status_once_and_write_with_them(site):
    heard = []

    def on_message(self, message):
        site.note(f"{message.position} {message.role} {len(message.tool_calls)}")

    def on_status(self, previous):
        heard.append((previous, self.loop.status, self.loop.output))

    site.tools.tool(lambda: "ok", name="act")
    agent = site.agent(on_message=on_message, on_status=on_status)
    script(agent, call("act"), die, "Done.")
    site.start(agent)
    site.run_until_death()
    site.reap_later()
    run_jobs()
    assert [note[2:] for note in site.notes()] == ["user 0", "assistant 1", "tool 0", "assistant 0"]
    assert heard == [("queued", "running", None), ("running", "completed", "Done.")]


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        (lambda session: 1 / 0, "ZeroDivisionError"),
        (lambda session: session.commit(), "cannot commit"),
        (lambda session: session.rollback(), "cannot commit, close or roll it back"),
        (lambda session: session.connection().exec_driver_sql("SELECT 1 / 0"), "division by zero"),
    ],
)
def test_a_hook_that_raises_or_commits_fails_the_loop_and_keeps_the_result(site, misdeed, words):
    def on_message(self, message):
        if message.role == "tool":
            site.note("the hook's")
            misdeed(site.db.session)

    site.tools.tool(lambda: site.note("the tool's") or "ok", name="act")
    agent = site.agent(on_message=on_message)
    script(agent, call("act"), "Done.")
    loop = site.run(agent)
    assert (loop.status, loop.reason, loop.tool_calls[0].result) == ("failed", "hook_error", "ok")
    assert words in loop.error
    assert site.notes() == ["the tool's"]
    site.commit(loop.resume())
    run_jobs()
    assert (loop.output, site.notes()) == ("Done.", ["the tool's"])


def test_a_hook_that_raises_never_undoes_a_stop(site):
    loop = site.start(site.agent(on_status=lambda self, previous: 1 / 0))
    site.commit(loop.stop())
    assert loop.status == "stopped"
    assert "ZeroDivisionError" in loop.error


def test_on_message_can_halt_the_loop_before_its_tools_run(site):
    def on_message(self, message):
        if message.tool_calls:
            self.loop.pause()

    site.tools.tool(lambda: site.note("ran"), name="act")
    agent = site.agent(on_message=on_message)
    script(agent, call("act"))
    loop = site.run(agent)
    assert (loop.status, loop.tool_calls[0].attempts, site.notes()) == ("paused", 0, [])


def test_on_status_can_keep_the_conversation_going(site):
    def on_status(self, previous):
        if self.loop.status == "completed" and self.loop.steps < 2:
            self.loop.send("Are you sure?")

    agent = site.agent(on_status=on_status)
    script(agent, "Yes.", "Quite.")
    loop = site.run(agent)
    assert [text for _, text in said(loop)] == ["Hello", "Yes.", "Are you sure?", "Quite."]


def test_hooks_that_chase_each_other_fail_the_loop(site):
    def on_status(self, previous):
        (self.loop.pause if self.loop.status.is_live else self.loop.resume)()

    loop = site.run(site.agent(on_status=on_status))
    assert not loop.status.is_live
    assert (loop.reason, loop.error[:27]) == ("hook_error", "Its hooks keep changing it,")


def test_on_finished_runs_after_the_commit_and_again_until_it_returns(site):
    troubles = [die, lambda: 1 / 0]

    def on_finished(self):
        assert site.sql("SELECT status FROM solid_loop.loops") == [("completed",)]
        site.note(self.loop.output)
        if troubles:
            troubles.pop(0)()

    agent = site.agent(on_finished=on_finished)
    script(agent, "Done.")
    loop = site.start(agent)
    site.run_until_death()
    assert site.reap_later() == [f"loop {loop.id}: expired hook"]
    for _ in range(2):
        assert site.notes() == []
        skip_time(10)
        run_jobs()
    assert (loop.status, site.notes()) == ("completed", ["Done."])
    assert site.sql("SELECT id FROM solid_loop.callbacks") == []


def test_an_on_finished_that_always_raises_is_given_up_visibly(site):
    loop = site.start(site.agent(on_finished=lambda self: 1 / 0))
    site.commit(loop.stop())
    while run_jobs():
        skip_time(10_000)
    [(attempts, error)] = site.sql("SELECT attempts, error FROM solid_loop.callbacks")
    assert (attempts, error[:17], loop.status) == (12, "ZeroDivisionError", "stopped")


def test_on_finished_can_delete_its_loop(site):
    agent = site.agent(on_finished=lambda self: [site.note(self.loop.output), self.loop.delete()])
    script(agent, "Done.")
    site.run(agent)
    assert (site.db.session.scalar(site.db.select(Loop)), site.notes()) == (None, ["Done."])


def test_on_mcp_session_runs_before_the_system_prompt_is_read(site):
    site.tools.tool(lambda: "gold", name="tier")

    def on_mcp_session(self, session):
        self.loop.update_state(tier=session.call_tool("tier")["content"][0]["text"])

    prompt = property(lambda self: f"The customer is {self.loop.state['tier']}.")
    agent = site.agent(on_mcp_session=on_mcp_session, system_prompt=prompt)
    model = script(agent, "Hi.")
    loop = site.run(agent)
    assert model.requests[0]["messages"][0]["content"] == "The customer is gold."
    assert (loop.state, loop.tool_calls) == ({"tier": "gold"}, [])


def test_an_error_while_claiming_a_hook_leaves_the_loop_as_it_ended(site, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise ValueError

    agent = site.agent(on_finished=lambda self: site.note("finished"))
    script(agent, "Hi.")
    loop = site.start(agent)
    site.finish(site.claim())
    monkeypatch.setattr(leases, "new_token", fail_once)
    run_jobs()
    skip_time(60)
    run_jobs()
    assert (loop.status, site.notes()) == ("completed", ["finished"])
