"""Replay and playback of loops with a hand-over, checks, questions and deferred tools."""

import pytest

from flask_solidloop import CallContext, Hold, McpServer, Refuse
from flask_solidloop.testing import call, play_back, run_jobs, script
from tests.harness.site import said, sent
from tests.replay.test_playback import export
from tests.replay.test_replay import command

__all__ = ["export"]


def test_each_turn_of_a_loop_that_was_handed_over_is_its_own_agents(site, export):
    billing = site.agent("Billing", system_prompt="You bill.")
    triage = site.agent(system_prompt="You sort.", mcps=[billing.as_tool("Bills.", hand_over=True)])
    models = script(triage, *[call("billing")] * 2), script(billing, *["Billed."] * 2)
    original = site.run(triage)
    assert command(site.app, "replay", original.id).exit_code == 0
    for model in models:
        first, replayed = model.requests
        assert replayed == first
    loop = play_back(export(original))
    assert (loop.agent, said(loop)) == ("Billing", said(original))


def test_checks_do_not_run_in_a_replay_and_a_held_answer_is_decided_in_a_playback(site, export):
    checked = []

    def check_input(self, message):
        if message.text == "Rude.":
            raise Refuse("Please be polite.")

    def check_output(self, answer):
        checked.append(answer)
        raise Hold("Read it first.")

    agent = site.agent(check_input=check_input, check_output=check_output)
    model = script(agent, *["Draft.", "Final."] * 2)
    original = site.run(agent)
    for act in (
        lambda: original.pending_approvals[0].reject(""),
        lambda: original.pending_approvals[0].approve(),
        lambda: original.send("Rude."),
    ):
        site.commit(act())
        run_jobs()
    assert "the same in 2 turns" in command(site.app, "replay", original.id).stdout
    assert (checked, sent(model.requests[3])) == (["Draft.", "Final."], sent(model.requests[1]))
    loop = play_back(export(original))
    assert (loop.output, said(loop)) == ("Final.", said(original)[:-1])


@pytest.mark.parametrize("run_tools", [False, True])
def test_a_question_of_a_deferred_tool_gets_its_answer_again(site, export, run_tools):
    @site.tools.tool
    def book(ctx: CallContext):
        return f"Booked for {ctx.ask('How many?', int)}."

    agent = site.agent(mcps=[McpServer("shop", site.tools, deferred=True)])
    script(agent, *[call("use_tool", name="book", arguments={}), "Done."] * 2)
    original = site.run(agent)
    site.commit(original.pending_questions[0].answer(3))
    run_jobs()
    assert command(site.app, "replay", original.id).exit_code == 0
    loop = play_back(export(original), run_tools=run_tools)
    assert (loop.tool_calls[0].result, loop.output) == ("Booked for 3.", "Done.")
