"""Tool names that providers refuse, and calls that models write as text."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flask_solidloop import Call, Provider, Reply, parse_xml_tool_calls
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.names import ToolNames
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.testing import call, script
from tests.llm.asking import each_dialect, tool
from tests.llm.bodies import calls_in, history_in
from tests.llm.recordings import walk

PORTABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def offered(body):
    return [name for path, name in walk(body["tools"]) if path[-1:] == ("name",)]


@each_dialect
def test_names_are_mapped_for_the_provider_and_back(site, scripted_agent, dialect):
    names = ["files/write", "files.write", "files_write", "2fa", "x" * 100]
    for name in names:
        site.tools.tool(lambda: "ok", name=name, description="A tool.")

    agent, model = scripted_agent(dialect, lambda body: [call(n) for n in offered(body)], "Done.")
    loop = site.run(agent)

    on_the_wire = offered(model.requests[0])
    assert all(map(PORTABLE.fullmatch, on_the_wire))
    assert sorted(made.name for made in loop.tool_calls) == sorted(["echo", *names])
    assert not any(made.is_error for made in loop.tool_calls)
    assert [name for _, name, _ in calls_in(history_in(model.requests[1]))] == on_the_wire


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("a_./1é", max_size=3) | st.text("a.", min_size=64), unique=True))
def test_no_two_names_collide(names):
    table = ToolNames(names)
    mapped = [table.to_wire(name) for name in names]
    assert all(map(PORTABLE.fullmatch, mapped))
    assert [table.from_wire(wire) for wire in mapped] == names
    assert all(table.to_wire(name) == name for name in names if PORTABLE.fullmatch(name))


WRITTEN = 'Let me see.\n<tool_call>\n{"name": "echo", "arguments": {"text": "hi"}}\n</tool_call>'


def test_by_default_a_call_in_the_text_neither_runs_nor_is_an_answer(site, scripted_agent):
    loop = site.run(scripted_agent("openai", WRITTEN, max_retries=0)[0])
    assert (loop.reason, loop.output, site.notes()) == ("retries_exhausted", None, [])
    assert "parse_xml_tool_calls" in loop.error


@pytest.mark.parametrize("text", [f"```\n{WRITTEN}\n```", WRITTEN.replace("echo", "other")])
def test_a_call_that_is_quoted_or_names_no_tool_is_only_text(site, scripted_agent, text):
    assert site.run(scripted_agent("openai", text)[0]).output == text


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_a_call_in_the_text_runs_once_the_layer_is_on(site, scripted_agent, dialect):
    site.solidloop.llm_middlewares.use(parse_xml_tool_calls)
    agent, model = scripted_agent(dialect, Reply(WRITTEN, "Hm."), "Done.")
    loop = site.run(agent)

    assert (loop.messages[1].text, site.notes(), loop.output) == ("Let me see.", ["hi"], "Done.")
    assert [c[1:] for c in calls_in(history_in(model.requests[1]))] == [("echo", {"text": "hi"})]
    assert b"<tool_call>" not in model.http_requests[1].content


def extracted(text):
    reply = Reply(text)
    extract_xml_calls(reply, [tool("a.b", code={"type": "string"}, count={"type": "integer"})])
    return reply.content, [(c.name, parse_arguments(c.arguments)) for c in reply.tool_calls]


@pytest.mark.parametrize(
    "inside",
    [
        '{"name": "a_b", "arguments": {"code": "42", "count": 42}}',
        '{"name": "a.b", "parameters": {"code": "42", "count": 42}}}',
        r'{"name": "a_b", "arguments": "{\"code\": \"42\", \"count\": 42}"}',
        "<function=a_b>\n<parameter=code>\n42\n</parameter>\n<parameter=count>\n42\n</parameter>\n"
        "</function>",
        "<function=a_b>\r\n<parameter=code>\r\n42\r\n</parameter>\r\n<parameter=count>42</parameter>"
        "</function>",
        "a_b\n<arg_key>code</arg_key><arg_value>42</arg_value>\n"
        "<arg_key>count</arg_key>\n<arg_value>42</arg_value>",
    ],
)
def test_each_way_to_write_a_call(inside):
    text = f"<tool_call>\n{inside}\n</tool_call>"
    assert extracted(f"So.{text}\n{text}") == ("So.", [("a.b", {"code": "42", "count": 42})] * 2)


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "a_b", "arguments": {"code": "4',
        "<tool_call><function=a_b><parameter=code>4",
        "<tool_call><function=a_b><parameter=code>4</parameter>",
        "<tool_call><function=a_b><parameter=code>4<parameter=count>2</parameter></function>",
        "<tool_call><function=a_b><parameter=code>a </tool_call> b</parameter></function>",
        "<tool_call>a_b<arg_key>code</arg_key><arg_value>4</tool_call>",
    ],
)
def test_a_written_call_that_is_cut_off_or_garbled_cannot_run(text):
    assert extracted(text)[1] == [("a.b", None)]


@pytest.mark.parametrize("frame", ["```\n{}\n```", "Like `{}`.", "<think>{}</think>No."])
def test_a_call_that_is_only_shown_is_not_made(frame):
    text = frame.format('<tool_call>{"name": "a_b"}</tool_call>')
    assert extracted(text) == (text, [])


def test_a_closing_tag_inside_a_json_string_is_part_of_it():
    text = '<tool_call>{"name": "a_b", "arguments": {"code": "</tool_call>"}}</tool_call>'
    assert extracted(text) == ("", [("a.b", {"code": "</tool_call>"})])


@each_dialect
@pytest.mark.parametrize("streamed", [True, False])
def test_numbers_keep_their_digits(site, dialect, streamed):
    arguments = '{"a": 1.234567890123456789, "b": [1e999]}'
    agent = site.agent(provider=Provider("m", dialect=dialect, stream=streamed))
    script(agent, Call("c", "pay", arguments), "Done.")
    site.run(agent)
    assert site.sql("SELECT raw_arguments FROM solid_loop.tool_calls") == [(arguments,)]


@pytest.mark.parametrize(
    "written",
    [
        '{"name": "pay", "arguments": {"a": 1.234567890123456789}}',
        "<function=pay><parameter=a>1.234567890123456789</parameter></function>",
    ],
)
def test_numbers_in_a_call_written_as_text_keep_their_digits(site, written):
    site.solidloop.llm_middlewares.use(parse_xml_tool_calls)
    agent = site.agent()
    script(agent, f"<tool_call>{written}</tool_call>", "Done.")
    site.run(agent)
    stored = site.sql("SELECT raw_arguments FROM solid_loop.tool_calls")
    assert stored == [('{"a": 1.234567890123456789}',)]
