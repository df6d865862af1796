"""`loop.rewind`."""

import json

import pytest

from flask_solidloop import CallContext, Compaction, InvalidTransition
from flask_solidloop.engine.runtime.history_cache import HistoryCache
from flask_solidloop.testing import call, run_jobs, script
from tests.harness.model import Gate
from tests.harness.site import said, sent


def chat(site, agent, *texts):
    loop = site.run(agent, texts[0])
    for text in texts[1:]:
        site.commit(loop.send(text))
        run_jobs()
    return loop


def test_no_worker_sends_a_hidden_message_from_its_cache(site, monkeypatch):
    monkeypatch.setattr(HistoryCache, "forget", lambda *_: None)  # As if another worker ended it.
    agent = site.agent()
    model = script(agent, "A1", "A2", "A3", "A4")
    loop = chat(site, agent, "Q1", "Q2")
    tokens = loop.tokens_total
    site.commit(loop.rewind(loop.messages[2]))
    assert (loop.reason, loop.tokens_total, len(site.all_messages(loop))) == ("rewound", tokens, 4)
    site.commit(loop.send("Q3"))
    run_jobs()
    site.commit(loop.rewind(loop.messages[-1]), loop.resume())
    run_jobs()
    asked = [("user", "Q1"), ("assistant", "A1"), ("user", "Q3")]
    assert [sent(request) for request in model.requests[2:]] == [asked, asked]
    assert said(loop.fork(loop.messages[-1])) == [*asked, ("assistant", "A4")]


def test_a_summary_of_hidden_messages_is_dropped(site):
    agent = site.agent(compaction=Compaction(at_tokens=200))
    model = script(agent, "A1", "A2 " * 400, "SUMMARY", "A3", "A4")
    loop = chat(site, agent, "Q1", "Q2", "Q3")
    assert "SUMMARY" in json.dumps(model.requests[-1])
    site.commit(loop.rewind(loop.messages[2]), loop.send("Q4"))
    run_jobs()
    assert [text for _, text in sent(model.requests[-1])] == ["Q1", "A1", "Q4"]


def test_it_passes_a_call_that_may_have_changed_something_only_by_force(site):
    site.tools.tool(lambda: 1, name="look", read_only=True)
    site.tools.tool(lambda: 1, name="refund", requires_approval=True)
    agent = site.agent()
    script(agent, *[[call("look"), call("refund")]] * 2, "Done.")
    loop = site.run(agent)
    site.commit(loop.rewind(loop.messages[1]), loop.resume())
    run_jobs()
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()
    with pytest.raises(InvalidTransition, match="has called refund"):
        loop.rewind(loop.messages[0])
    with pytest.raises(ValueError, match="no tool's result"):
        loop.rewind(loop.messages[2])
    fork = loop.fork(loop.messages[-1])
    with pytest.raises(InvalidTransition, match="has called refund"):
        fork.rewind(fork.messages[0])
    site.commit(loop.rewind(loop.messages[0], force=True), loop.resume())
    assert (loop.messages, loop.output) == ([], None)


def test_a_viewer_is_told_to_drop_what_was_rewound_in_mid_turn(site, model):
    model.says("A1", ["Half", gate := Gate()], "A3")
    site.worker()
    loop = site.start(site.agent(provider=model.provider()), "Q1").wait(30)
    site.commit(loop.send("Q2"))
    gate.reached()
    shown, updates = {}, loop.stream(include=("text", "user"))
    for update in updates:
        if update.event == "reset":
            shown.pop(update.data["message"], None)
        else:
            shown[update.data["message"]] = update.data["text"]
        if update.data.get("text") == "Half":
            site.elsewhere(loop.id, lambda it: (it.rewind(it.messages[1]), it.resume()))
    assert list(shown.values()) == ["Q1", "A3"]


@pytest.mark.parametrize("where", ["tool", "on_message", "on_output"])
def test_a_loop_rewinds_itself_from_a_tool_or_a_hook(site, where):
    left = [where]

    def rewind(loop, here):
        if here in left and len(loop.messages) > 1:
            left.clear()
            loop.rewind(loop.messages[1])
            loop.resume()

    @site.tools.tool(read_only=True)
    def look(ctx: CallContext) -> None:
        rewind(ctx.loop, "tool")

    agent = site.agent(
        on_message=lambda self, message: rewind(self.loop, "on_message"),
        on_output=lambda self, output: rewind(self.loop, "on_output"),
    )
    script(agent, "A1" if where == "on_output" else [call("look"), call("look")], "A2")
    assert said(site.run(agent)) == [("user", "Hello"), ("assistant", "A2")]
