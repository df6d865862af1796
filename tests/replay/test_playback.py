"""`flask solidloop export`, and the test kit's `play_back`."""

import json
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel

from flask_solidloop import CallContext, Compaction, ConfigurationError, Document, Image, ToolError
from flask_solidloop.testing import call, play_back, run_jobs, script
from tests.harness.site import said
from tests.replay.test_replay import command

PHOTO = Image(b"\x89PNG\r\n" + b"pixels" * 20, "image/png")


@pytest.fixture
def export(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(loop):
        assert command(site.app, "export", loop.id).exit_code == 0
        site.sql("DELETE FROM note")
        return Path(f"loop-{loop.id}.json")

    return write


@pytest.fixture
def original(site):
    """With files, an error, a child, an edit, a rejection, a deferral, a stop and steering."""

    @site.tools.tool
    def look(number: int):
        site.note(f"look {number}")
        if not number:
            raise ToolError("No such order.")
        return ["Café", PHOTO]

    @site.tools.tool(requires_approval=True)
    def pay(amount: int):
        site.note(f"pay {amount}")
        return f"Paid {amount}."

    @site.tools.tool
    def book(ctx: CallContext):
        ctx.defer()

    checker = site.agent("Checker")
    agent = site.agent(mcps=[site.tools, checker.as_tool("Checks.")])
    script(checker, call("look", number=2), "Late.")
    script(agent, [call("look", number=1), call("look", number=0), call("checker", task="Go.")])
    script(agent, [call("pay", amount=50), call("pay", amount=9), call("book")], "Done.")
    script(agent, call("pay", amount=1), "Bye.")
    loop = site.run(agent, ["Hello", Document(b"a,b", name="a.csv")], state={"n": 1}, tenant="acme")
    site.commit(loop.send("Hurry."))
    for decide in (
        lambda: loop.tool_calls[3].approve(by="staff@example.com", arguments={"amount": 5}),
        lambda: loop.tool_calls[4].reject("Twice."),
        lambda: loop.tool_calls[5].complete("Booked."),
        lambda: loop.send("Again."),
        loop.stop,
        lambda: loop.send("Never mind."),
    ):
        site.commit(decide())
        run_jobs()
    assert loop.output == "Bye."
    return loop


@pytest.mark.parametrize(
    ("run_tools", "notes"),
    [(False, []), (["pay"], ["pay 5"]), (True, ["look 1", "look 2", "pay 5"])],
)
def test_it_has_the_same_history_and_runs_only_the_chosen_tools(
    site, original, export, run_tools, notes
):
    path = export(original)
    assert "staff@example.com" not in path.read_text()
    loop = play_back(path, run_tools=run_tools)

    assert loop.id != original.id
    assert [m.content for m in loop.messages] == [m.content for m in original.messages]
    assert [made.status for made in loop.tool_calls] == [
        made.status for made in original.tool_calls
    ]
    assert (loop.state, loop.tenant, loop.tokens_total) == ({"n": 1}, "acme", original.tokens_total)
    assert site.notes() == notes
    assert "answer_turn" not in site.runtime.llm_middlewares


def test_a_bug_in_a_tool_shows_and_its_fix_too(site, export):
    stock = {}
    site.tools.tool(lambda item: stock[item], name="count")
    agent = site.agent()
    script(agent, call("count", item="cups"), "Sorry.")
    path = export(site.run(agent))
    assert "KeyError" in play_back(path, run_tools=True).tool_calls[0].error
    stock["cups"] = 3
    customer = site.add(site.Customer())
    loop = play_back(path, run_tools=True, subject=customer)
    assert (loop.tool_calls[0].result, loop.subject) == ("3", customer)


def test_it_ends_where_the_file_does_and_the_test_may_go_on(site, export):
    site.tools.tool(lambda: "Paid.", name="pay", requires_approval=True)
    agent = site.agent()
    script(agent, call("pay"), httpx.Response(400))
    original = site.run(agent)
    path = export(original)
    assert play_back(path).waiting_for == "approval"

    site.commit(original.pending_approvals[0].approve())
    run_jobs()
    assert "exists" in command(site.app, "export", original.id).output
    command(site.app, "export", original.id, "-o", path)
    assert "HTTP 400" in json.loads(path.read_text())["error"]
    loop = play_back(path)
    assert (loop.status, "no reply for this turn" in loop.error) == ("paused", True)
    script(agent, "Done.")
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Done."


def test_corrections_summaries_and_a_pause_for_steps_come_again(site, export):
    class Verdict(BaseModel):
        is_fine: bool

    answers = iter([call("read")] * 4 + ["Fine!", {"is_fine": True}])

    def reply(request):
        is_summary = request["messages"][-1]["content"].startswith("<transcript>")
        return "So far." if is_summary else next(answers)

    site.tools.tool(lambda: "word " * 300, name="read")
    agent = site.agent(output_type=Verdict, compaction=Compaction(at_tokens=1000), max_steps=4)
    model = script(agent, *[reply] * 20)
    original = site.run(agent)
    site.commit(original.resume())
    run_jobs()
    model.replies.clear()
    loop = play_back(export(original))
    assert (said(loop), loop.output) == (said(original), Verdict(is_fine=True))
    assert "So far." in [message.text for message in site.all_messages(loop)]


def test_a_file_is_read_as_editors_save_it_and_a_mistake_in_it_is_named(site, export):
    agent = site.agent()
    script(agent, "Olé.")
    path = export(site.run(agent))
    text = path.read_text()
    for encoding in "utf-8-sig", "utf-16":
        path.write_text(text, encoding, newline="\r\n")
        assert play_back(path).output == "Olé."
    mistakes = {
        "not JSON": text[:-5],
        "messages.1.assistant.txet": text.replace('"text"', '"txet"'),
        "format: Input should be 1": text.replace('"format": 1', '"format": 2'),
        "Its state": json.dumps(json.loads(text) | {"state": {"total": float("nan")}}),
        "Did you mean 'Support'": text.replace("Support", "Suport"),
        "must begin with one of the user's": json.dumps(json.loads(text) | {"messages": []}),
    }
    for told, mistaken in mistakes.items():
        path.write_text(mistaken)
        with pytest.raises(ConfigurationError, match=told):
            play_back(path)
    path.write_text(text)
    with pytest.raises(ConfigurationError, match="no call of 'pay'"):
        play_back(path, run_tools=["pay"])
    assert "There is no loop 99" in command(site.app, "export", 99).output
    assert json.loads(command(site.app, "export", 1, "-o", "-").stdout) == json.loads(text)
