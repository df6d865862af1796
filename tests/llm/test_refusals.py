"""Refusals that would repeat on every later turn, unless the request changes."""

import json

import httpx
import pytest

from flask_solidloop import Document, Image, Provider, Reply, Usage
from flask_solidloop.testing import call, run_jobs, script
from tests.llm.asking import follow_up, refusal, stream
from tests.llm.recordings import walk

GOOD, BAD = Image(b"good" * 50, "image/png"), Image(b"bad!" * 50, "image/png")
PDF = Document(b"%PDF-broken", name="a.pdf")
NOTE = "provider refused it"


def refusing(part, answer):
    """A model that says which files it got, unless `part` is one of them."""

    def rule(body):
        text = json.dumps(body)
        if part.base64 in text:
            return answer()
        return f"good: {GOOD.base64 in text}, notes: {text.count(NOTE)}"

    return [rule] * 10


def coded(code):
    return httpx.Response(400, json={"error": {"message": "No.", "code": code}})


def failed(code):
    error = {"code": code, "message": "No."}
    return stream({"type": "response.failed", "response": {"error": error, "output": []}})


@pytest.mark.parametrize(
    ("dialect", "part", "answer"),
    [
        ("openai", BAD, lambda: coded("image_parse_error")),
        ("openai", PDF, lambda: coded("invalid_file")),
        ("openai", BAD, lambda: refusal("Failed to load image or audio file", 500)),
        ("openai_responses", BAD, lambda: failed("image_too_small")),
        ("openai_responses", BAD, lambda: failed("image_content_policy_violation")),
        ("anthropic", BAD, lambda: refusal("Could not process image")),
        ("anthropic", PDF, lambda: refusal("The PDF specified was not valid.")),
        ("gemini", PDF, lambda: refusal("The document has no pages.")),
    ],
)
def test_a_refused_attachment_becomes_a_note_and_the_others_stay(site, dialect, part, answer):
    agent = site.agent(provider=Provider("m", dialect=dialect))
    model = script(agent, *refusing(part, answer))
    loop = site.run(agent, ["Compare.", GOOD, part])
    assert loop.output == "good: True, notes: 1"
    asked = len(model.requests)
    follow_up(site, loop)
    assert (loop.output, len(model.requests)) == ("good: True, notes: 1", asked + 1)
    assert loop.messages[0].content == ["Compare.", GOOD, part]


def test_a_tools_refused_image_does_not_cost_an_earlier_one(site):
    site.tools.tool(lambda: BAD, name="plot")
    agent = site.agent()
    script(agent, call("plot"), *refusing(BAD, lambda: coded("invalid_image")))
    assert site.run(agent, [GOOD]).output == "good: True, notes: 1"


def test_attachments_come_back_if_leaving_them_out_did_not_help(site):
    agent = site.agent()
    wrong = [refusal("temperature is not supported by m-vision") for _ in range(2)]
    script(agent, *wrong, *refusing(BAD, None))
    loop = site.run(agent, [GOOD])
    assert loop.reason == "provider_error"
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "good: True, notes: 0"


def test_a_413_costs_the_large_image_and_teaches_no_window(site):
    large = Image(b"huge" * 100_000, "image/png")
    site.tools.tool(lambda: "x" * 50_000, name="act")
    agent = site.agent()
    model = script(agent, httpx.Response(413), call("act"), *refusing(large, None))
    assert site.run(agent, ["Look.", GOOD, large]).output == "good: True, notes: 1"
    assert model.requests[-1]["messages"][-1]["content"] == "x" * 50_000


EITHER = {
    "$defs": {"ById": {"properties": {"id": {"type": "integer"}}, "required": ["id"]}},
    "type": "object",
    "anyOf": [
        {"$ref": "#/$defs/ById"},
        {"properties": {"tags": {"type": "array"}}, "required": ["tags"]},
    ],
}


def schema_in(body):
    keys = ("parameters", "input_schema", "parametersJsonSchema")
    return next(value for path, value in walk(body["tools"]) if path and path[-1] in keys)


@pytest.mark.parametrize(
    ("dialect", "words"),
    [
        ("openai", "Invalid schema for function 'find': schema must have type 'object'"),
        ("openai_responses", "Invalid schema for function 'find': array schema missing items."),
        ("anthropic", "tools.0.custom.input_schema: input_schema does not support oneOf"),
        ("gemini", "GenerateContentRequest.tools[0].function_declarations[0].parameters: invalid"),
    ],
)
@pytest.mark.parametrize("refusals", [1, 2])
def test_a_refused_tool_schema_is_fitted_and_still_validates(site, dialect, words, refusals):
    site.tools.tool(lambda **given: "Found.", name="find", input_schema=EITHER)
    agent = site.agent(provider=Provider("m", dialect=dialect))
    answers = [refusal(words) for _ in range(refusals)]
    model = script(agent, *answers, [call("find"), call("find", id=1)], "Done.")
    loop = site.run(agent)

    assert [made.is_error for made in loop.tool_calls] == [True, False]
    first, last = schema_in(model.requests[0]), schema_in(model.requests[-1])
    assert ("anyOf" in first, "anyOf" in last) == (True, False)
    tags = {"type": "array"} | ({"items": {}} if refusals == 2 else {})
    assert last["properties"] == {"id": {"type": "integer"}, "tags": tags}
    assert '"required": ["tags"]' in last["description"]


def test_a_recursive_schema_can_be_simplified(site):
    node = {"type": "object", "properties": {"child": {"$ref": "#"}, "odd": {"$ref": "#/none"}}}
    site.tools.tool(lambda **given: "Found.", name="find", input_schema=node)
    agent = site.agent()
    model = script(agent, refusal("JSON schema conversion failed"), "Done.")
    assert site.run(agent).output == "Done."
    assert "$ref" not in json.dumps(model.requests[-1])


@pytest.mark.parametrize(
    "words",
    [
        "Trying to keep the first 6547 tokens when context the overflows. However, the model is "
        "loaded with context length of only 4096 tokens, which is not enough.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
    ],
)
def test_an_overflow_is_known_in_a_local_servers_words(site, words):
    site.tools.tool(lambda: "x" * 50_000, name="act")
    agent = site.agent()
    script(agent, call("act"), httpx.Response(400, json={"error": words}), "Done.")
    assert site.run(agent).output == "Done."


def ollama(body):
    """Its window has 4,096 tokens. Of a longer prompt it reads half a window, and says nothing."""
    tokens = len(json.dumps(body).split())
    if tokens > 4096:
        return Reply("A guess.", usage=Usage(2050, 3))
    return Reply("An answer.", usage=Usage(tokens, 3))


@pytest.fixture
def local(site):
    site.tools.tool(lambda: "word " * 50_000, name="act")
    return site.agent(provider=Provider("m", base_url="http://localhost:11434"))


def test_a_prompt_that_was_cut_in_silence_is_shortened_and_sent_again(site, local):
    model = script(local, call("act"), ollama, ollama)
    loop = site.run(local)
    assert (loop.output, len(model.requests)) == ("An answer.", 3)
    assert [m.tokens_prompt for m in site.all_messages(loop) if m.hidden] == [2050]


@pytest.mark.parametrize(("words", "output"), [(4000, "An answer."), (5000, None)])
def test_a_cut_prompt_that_cannot_be_shortened_fails(site, local, words, output):
    script(local, ollama, ollama)
    loop = site.run(local, "wonderful " * words)
    assert loop.output == output
    assert output or "OLLAMA_CONTEXT_LENGTH" in loop.error
