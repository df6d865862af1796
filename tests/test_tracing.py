import json
import logging
import subprocess
import sys

import pytest
from flask import current_app
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from flask_solidloop import Postpone, Provider
from flask_solidloop.engine.runtime import tracing
from flask_solidloop.testing import call, run_jobs, script


@pytest.fixture
def spans(monkeypatch):
    """A process can set its provider only once, so this one is patched in."""
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    monkeypatch.setattr(tracing, "_tracer", provider.get_tracer("flask_solidloop"))
    return lambda: sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)


def lookup(name: str) -> str:
    with trace.get_tracer("host").start_as_current_span("query"):
        return "a private result"


def test_a_run_is_one_trace_under_the_request_that_started_it(site, spans):
    site.tools.tool(lookup, requires_approval=True)
    agent = site.agent(on_finished=lambda self: None)
    script(agent, call("lookup", name="a private argument"), "A private answer.")
    with trace.get_tracer("host").start_as_current_span("POST /tickets"):
        loop = site.start(agent, "A private question.")
    site.worker()
    site.commit(loop.wait(30).pending_approvals[0].approve())
    site.until(lambda: spans()[-1].name == "on_finished")

    request, run, turn, gate, tool, query, *rest = spans()
    assert [span.name for span in (run, turn, gate, tool, *rest)] == [
        "invoke_agent Support",
        "chat test",
        "execute_tool lookup",
        "execute_tool lookup",
        "chat test",
        "on_finished",
    ]
    assert run.parent.span_id == request.context.span_id
    assert {span.parent.span_id for span in (turn, gate, tool, *rest)} == {run.context.span_id}
    assert query.parent.span_id == tool.context.span_id
    assert len({span.context.trace_id for span in spans()}) == 1

    assert turn.kind is trace.SpanKind.CLIENT
    assert turn.attributes["gen_ai.usage.input_tokens"] == loop.messages[1].tokens_prompt > 0
    assert turn.attributes["gen_ai.conversation.id"] == str(loop.id)
    assert tool.attributes["gen_ai.tool.call.id"] == loop.tool_calls[0].call_id
    assert [span.attributes["solidloop.tool.was_called"] for span in (gate, tool)] == [False, True]
    assert not any("private" in span.to_json() for span in spans())


def test_a_child_joins_the_trace_and_a_reopened_loop_begins_another(site, spans):
    child = site.agent("Child")
    parent = site.agent(mcps=[child.as_tool("Delegate.")])
    script(child, "Done.")
    script(parent, call("child", task="Go."), "Done.", "Again.")
    loop = site.run(parent)
    _, _, delegation, child_run, *_ = first = spans()
    assert (child_run.name, child_run.parent) == ("invoke_agent Child", delegation.context)
    assert len({span.context.trace_id for span in first}) == 1

    site.commit(loop.send("More."))
    run_jobs()
    run, turn = spans()[len(first) :]
    assert turn.context.trace_id == run.context.trace_id != delegation.context.trace_id


def test_an_error_is_named_by_its_class_alone_and_a_wait_is_none(site, spans):
    @site.tools.tool
    def broken():
        raise KeyError("a private key")

    @site.tools.tool
    def later():
        raise Postpone(60)

    agent = site.agent()
    script(agent, [call("broken"), call("later")])
    site.run(agent)
    failed, postponed = spans()[-2:]
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "KeyError")
    assert postponed.status.is_ok
    assert "private" not in failed.to_json()


def test_content_is_opt_in_and_every_name_is_the_conventions(make_site, spans):
    site = make_site(trace_content="true")
    site.tools.tool(lookup)
    agent = site.agent(system_prompt="Be brief.")
    script(agent, call("lookup", name="Ada"), "Found.")
    site.run(agent)
    _, _, tool, _, turn = spans()
    assert tool.attributes["gen_ai.tool.call.arguments"] == '{"name":"Ada"}'
    assert tool.attributes["gen_ai.tool.call.result"] == "a private result"
    asked = json.loads(turn.attributes["gen_ai.input.messages"])
    assert [m["parts"][0]["type"] for m in asked] == ["text", "tool_call", "tool_call_response"]
    assert "Found." in turn.attributes["gen_ai.output.messages"]
    names = {name for span in spans() for name in span.attributes if name.startswith("gen_ai")}
    # The conventions have renamed `cache_creation` to this since the package's constants froze.
    names.remove("gen_ai.usage.cache_write.input_tokens")
    assert names <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        (Provider("m", dialect="gemini"), "gcp.gemini"),
        (Provider("m", base_url="https://ours.openai.azure.com/openai/v1"), "azure.ai.openai"),
        (Provider("m", base_url="https://gateway.test", stream=False), "openai"),
    ],
)
def test_a_turns_span_names_who_served_it(site, spans, provider, name):
    agent = site.agent(provider=provider)
    script(agent, "Hi.")
    site.run(agent)
    facts = spans()[-1].attributes
    assert (facts["gen_ai.provider.name"], facts["server.port"]) == (name, 443)
    assert ("gen_ai.response.time_to_first_chunk" in facts) is provider.stream


def test_the_package_imports_without_the_extra():
    hidden = "import sys; sys.modules['opentelemetry'] = None; import flask_solidloop"
    assert subprocess.run([sys.executable, "-c", hidden]).returncode == 0


def test_log_records_carry_the_loops_id_and_the_apps_messages_stay_as_written(site, caplog):
    @site.tools.tool
    def broken():
        current_app.logger.warning("Charging %s", "a card")
        raise KeyError

    agent = site.agent()
    script(agent, call("broken"), "Sorry.")
    with caplog.at_level(logging.WARNING):
        loop = site.run(agent)
        site.app.logger.warning("Outside")
    assert caplog.messages == [
        "Charging a card",
        f"Loop {loop.id}: 'broken' failed",
        "Outside",
    ]
    assert [vars(record).get("loop_id") for record in caplog.records] == [loop.id, loop.id, None]
