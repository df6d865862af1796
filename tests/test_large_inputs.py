"""What becomes of input at and past each limit. `benchmarks/large_inputs.py` times it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flask_solidloop import CallContext, Reply
from flask_solidloop.admin.formats import pretty
from flask_solidloop.llm import text_forwarder
from flask_solidloop.llm.dialects import openai_calls
from flask_solidloop.llm.think_tags import ThinkSplitter
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.mcp import results
from flask_solidloop.store.queries import history
from flask_solidloop.testing import call, run_jobs, script
from flask_solidloop.web.markdown import markdown
from tests.benchmarks.large_inputs import SPARSE_TABLE, arguments, images


def test_markdown_and_json_that_would_grow_out_of_proportion_are_shown_as_written():
    assert markdown(SPARSE_TABLE) == f'<div class="plain">{SPARSE_TABLE}</div>'
    assert markdown("|a|b|c|\n|-|-|-|\n" + "|1|2|3|\n|4|\n" * 500).count("<td>") == 3000
    nested = "[" * 150 + "1, " * 999 + "1" + "]" * 150
    assert pretty(nested) == nested


@pytest.mark.parametrize("options", [{}, {"call_id": str, "name": ""}])
def test_streamed_arguments_are_parsed_once(monkeypatch, options):
    parsed, assembler = [], openai_calls.CallAssembler()
    monkeypatch.setattr(openai_calls, "parse_arguments", parsed.append)
    for delta in arguments(100, **options):
        assembler.add(delta["tool_calls"][0], 0)
    assert parsed == [made.arguments for made in assembler.calls]


@given(st.dictionaries(st.text('"\\{}a'), st.text('"\\{}\n')), st.integers(1, 5))
def test_a_call_is_whole_at_its_last_piece_and_no_sooner(value, step):
    text, partial = json.dumps({"a": value}), openai_calls.PartialCall()
    for at in range(0, len(text), step):
        assert not partial.is_whole
        partial.append(text[at : at + step])
    assert partial.is_whole


@pytest.mark.parametrize(("rest", "shown"), [("ink>Hm.</think>Hi", "Hi"), ("e", "\n \n<the")])
def test_blanks_at_the_start_of_a_stream_are_kept_unless_a_thought_follows(rest, shown):
    splitter = ThinkSplitter()
    pieces = [piece for text in ("\n", " ", "\n<t", "h", rest) for piece in splitter.feed(text)]
    assert "".join(text for kind, text in pieces if kind == "content") == shown


def test_a_call_in_text_is_read_whatever_its_length():
    for length in range(950, 1030):
        value = {"a": "x" * length, "b": [True, -1.5e-7, "é🙂</tool_call>"], "c": "y" * 3000}
        reply = Reply(f"<tool_call>{json.dumps({'name': 'f', 'arguments': value})}</tool_call>")
        extract_xml_calls(reply)
        assert [json.loads(made.arguments) for made in reply.tool_calls] == [value]


@pytest.mark.parametrize("delta", [{"content": "字" * 400}, {"refusal": "x" * 1200}])
def test_a_reply_is_measured_in_bytes_whichever_part_holds_them(site, model, monkeypatch, delta):
    monkeypatch.setattr(text_forwarder, "MAX_REPLY_BYTES", 1000)
    model.says([delta])
    assert "over the limit" in site.run(site.agent(provider=model.provider())).error


def test_a_message_with_too_many_bytes_of_files_is_refused(site):
    with pytest.raises(ValueError, match=r"64 MiB together, and these have 65\.0\. Send fewer"):
        site.agent().start(images(1, 2**20) * 65)


def test_a_results_files_past_the_limit_become_notes(site, monkeypatch):
    monkeypatch.setattr(results, "MAX_FILES_BYTES", 1000)
    files = images(3, 400)
    site.tools.tool(lambda: files, name="scan")
    script(agent := site.agent(), call("scan"), "Seen.")
    *kept, note = site.run(agent).messages[2].content
    assert kept == files[:2]
    assert "was left out" in note


@pytest.mark.parametrize("is_cached", [True, False])
def test_a_history_past_the_limit_goes_on_with_its_newest_files(
    site, model, monkeypatch, is_cached
):
    monkeypatch.setattr(history, "MAX_FILES_BYTES", 1000)
    site.runtime.history_cache.max_loops = int(is_cached)
    files = images(15, 200)
    batches = iter([*([file] for file in files[:8]), files[8:]])
    site.tools.tool(lambda: next(batches), name="scan")
    model.says(*[call("scan")] * 9, "Seen.")
    loop = site.run(site.agent(provider=model.provider()))

    bodies = [json.dumps(request) for request in model.requests]
    sent = [[n for n, file in enumerate(files) if file.base64 in body] for body in bodies]
    assert sent[5:] == [[0, 1, 2, 3, 4], [4, 5], [4, 5, 6], [4, 5, 6, 7], [10, 11, 12, 13, 14]]
    assert bodies[-1].count(history.FILE_LEFT_OUT) == 10
    assert (loop.output, loop.messages[2].content) == ("Seen.", files[:1])
    assert json.loads(loop.events[-1].request) == model.requests[-1]
    assert not site.sql(
        "SELECT 1 FROM solid_loop.events WHERE position(:file IN request_change) > 0",
        file=files[-1].base64.encode(),
    )


def test_the_limit_on_state_counts_the_characters_of_all_of_it(site):
    loop = site.start(site.agent(), state={"a": "字" * 1_700_000})
    site.commit(loop.update_state(b="x" * 8_000_000))
    with pytest.raises(ValueError, match=r"would make it 10,100,027\. Set keys"):
        loop.update_state(c="x" * 400_000)
    site.commit(loop.update_state(b=None, c="x" * 400_000))
    assert (len(loop.state["a"]), loop.state["b"]) == (1_700_000, None)


def test_a_tool_is_refused_at_its_call_and_a_state_past_the_limit_may_shrink(site):
    @site.tools.tool
    def remember(ctx: CallContext) -> str:
        with pytest.raises(ValueError, match="state takes up to"):
            ctx.loop.update_state(c="more")
        ctx.loop.update_state(b=None)
        return "Done."

    script(agent := site.agent(), call("remember"), "Noted.")
    loop = site.start(agent)
    large = "jsonb_build_object('a', repeat('x', 10000000), 'b', 'some text')"
    site.sql(f"UPDATE solid_loop.loops SET state = {large}")
    run_jobs()
    assert (loop.messages[2].text, loop.state["b"], "c" in loop.state) == ("Done.", None, False)


def test_a_key_and_a_title_take_their_stated_length_in_any_script(site):
    text = "".join(chr(0x20000 + 79 * number) for number in range(500))
    loop = site.start(site.agent(), key=text, title=text)
    site.commit(message := loop.send("More", key=text))
    assert (loop.key, loop.title, message.key) == (text, text, text)
