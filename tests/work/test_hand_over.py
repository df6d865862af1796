"""`as_tool(hand_over=True)`, `as_tool(attachments=True)` and `context()`."""

import json
from contextlib import contextmanager

import pytest
from flask import g

from flask_solidloop import ConfigurationError, Document
from flask_solidloop.testing import call, run_jobs, script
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
