"""`as_tool(hand_over=True)`, `as_tool(attachments=True)` and `context()`."""

import json
from contextlib import contextmanager, suppress
from uuid import uuid4

import pytest
from flask import g

from flask_solidloop import CallContext, ConfigurationError, Document, ToolError
from flask_solidloop.testing import call, run_jobs, script, skip_time
from tests.harness.site import sent

PDF = Document(b"%PDF-1.4 an invoice", "application/pdf", "invoice.pdf")


def test_the_loop_goes_on_as_the_other_agent_with_its_history_and_its_key(site):
    site.tools.tool(lambda: "Looked.", name="look", requires_approval=True)
    disputes = site.agent("Disputes", system_prompt="Settle disputes.", mcps=[])
    triage = site.agent("Triage", mcps=[site.tools, disputes.as_tool("Disputes", hand_over=True)])
    script(triage, [call("disputes"), call("look"), call("disputes")])
    model = script(disputes, "Its own.", "Settled.", "Again.")
    own = site.run(disputes, key="mail 1")
    loop = site.run(triage, ["It is wrong.", PDF], key="mail 1")
    assert loop.agent == "Triage"
    site.commit(loop.pending_approvals[0].approve())
    run_jobs()

    assert (loop.agent, loop.first_agent, loop.output) == ("Disputes", "Triage", "Settled.")
    assert [made.status for made in loop.tool_calls] == ["completed", "completed", "failed"]
    request = model.requests[-1]
    assert sent(request)[0] == ("system", "Settle disputes.")
    assert PDF.base64 in json.dumps(request)
    assert "tool_call" not in json.dumps(request)  # It has no tools, so past calls are text.
    assert (triage.start("x", key="mail 1"), disputes.start("x", key="mail 1")) == (loop, own)
    site.commit(loop.send("More"))
    run_jobs()
    assert (loop.output, loop.children) == ("Again.", [])


def test_agents_that_hand_back_and_forth_pause_at_max_steps(site):
    first, second = site.agent("A", max_steps=3), site.agent("B", max_steps=3)
    first.mcps = [second.as_tool("B", hand_over=True)]
    second.mcps = [first.as_tool("A", hand_over=True)]
    script(first, call("b"), call("b"))
    script(second, call("a"))
    loop = site.run(first)
    assert (loop.reason, loop.agent, loop.first_agent) == ("max_steps", "B", "A")


@pytest.mark.parametrize("attachments", [True, False])
def test_a_child_gets_the_attachments_once_if_asked(site, attachments):
    reader = site.agent("Reader")
    parent = site.agent(mcps=[reader.as_tool("Read.", attachments=attachments)])
    script(parent, call("reader", task="Read it."), "Done.")
    script(reader, "Read.")
    loop = site.run(parent, ["Look.", PDF, PDF])
    assert loop.children[0].messages[0].content == (
        ["Read it.", PDF] if attachments else "Read it."
    )


def test_the_context_is_around_the_prompt_rules_tools_and_checks(site):
    seen = {}

    def sees(where, value=None):
        def look(*_):
            local = site.db.session.scalar(site.db.text("SHOW application_name"))
            seen[where] = g.get("locale"), local
            return value

        return look

    @contextmanager
    def context(self):
        g.locale = self.subject.name
        site.db.session.execute(site.db.text("SET LOCAL application_name = 'tenant'"))
        yield
        del g.locale

    @site.tools.tool(key=sees("key", "k"), requires_approval=sees("rule", False))
    async def look() -> None:
        sees("tool")()

    hooks = {name: sees(name) for name in ("check_input", "check_output", "on_output")}
    agent = site.agent(context=context, system_prompt=property(sees("prompt")), **hooks)
    script(agent, call("look"), "Done.")
    assert site.run(agent, subject=site.add(site.Customer(name="nb"))).output == "Done."
    assert seen == dict.fromkeys([*hooks, "prompt", "key", "rule", "tool"], ("nb", "tenant"))


def test_a_context_without_its_decorator_is_refused(site):
    def context(self):
        yield

    with pytest.raises(ConfigurationError, match="@contextmanager"):
        site.agent(context=context)


@pytest.mark.parametrize("where", ["rule", "check_input", "check_output"])
def test_a_context_that_swallows_errors_lets_nothing_through(site, where):
    def rule(name):
        return lambda *_: name == where and 1 / 0

    site.tools.tool(lambda: site.note("paid"), name="pay", requires_approval=rule("rule"))
    checks = {name: rule(name) for name in ("check_input", "check_output")}
    agent = site.agent(context=lambda self: suppress(Exception), **checks)
    script(agent, "Unchecked." if where == "check_output" else call("pay"), "Done.")
    assert (site.run(agent).status, site.notes()) == ("failed", [])


@pytest.mark.parametrize("ending", ["return", "raise", "defer", "ask"])
def test_a_role_with_no_rights_on_our_tables_lasts_for_the_tool_however_it_ends(site, ending):
    role = f"tenant_{uuid4().hex}"
    site.sql(f"CREATE ROLE {role}; GRANT ALL ON note, note_id_seq TO {role}")
    site.sql("ALTER TABLE note ALTER text SET NOT NULL, ADD author text DEFAULT current_user")
    site.callback(site.sql, f"DROP OWNED BY {role}; DROP ROLE {role}")
    site.callback(site.db.session.rollback)

    @contextmanager
    def context(self):
        site.db.session.execute(site.db.text(f"SET LOCAL ROLE {role}"))
        yield

    @site.tools.tool(key=lambda *_: "once")
    def write(ctx: CallContext) -> str:
        site.db.session.add(note := site.Note())
        note.text = ctx.ask("What?") if ending == "ask" else "Written."
        if ending == "raise":
            raise ToolError("No.")
        return ctx.defer(60, otherwise="Fine.") if ending == "defer" else "Fine."

    hooks = dict.fromkeys(["check_input", "check_output", "on_output"], lambda *_: None)
    script(agent := site.agent(context=context, **hooks), call("write"), "Done.")
    loop = site.run(agent)
    site.commit(*(made.answer("Written.") for made in loop.pending_questions))
    skip_time(61)
    run_jobs()
    assert (loop.output, loop.tool_calls[0].result) == (
        "Done.",
        "No." if ending == "raise" else "Fine.",
    )
    assert site.sql("SELECT author FROM note") == ([] if ending == "raise" else [(role,)])


def test_a_hand_over_that_has_yet_to_happen_goes_with_its_turn_in_a_fork_and_a_rewind(site):
    site.tools.tool(lambda: "Looked.", name="look", requires_approval=True)
    disputes = site.agent("Disputes")
    triage = site.agent("Triage", mcps=[site.tools, disputes.as_tool("Disputes", hand_over=True)])
    script(triage, [call("disputes"), call("look")])
    loop = site.run(triage)
    before, after = (loop.fork(message) for message in loop.messages[:2])
    site.commit(loop.rewind(loop.messages[1], force=True))
    assert [(each.agent, each.first_agent) for each in (loop, before, after)] == [
        *[("Triage", None)] * 2,
        ("Disputes", "Triage"),
    ]
