"""Real exchanges with tools that the provider runs, against what its official SDK reads of them."""

import base64
import json
import re
from pathlib import Path

import anthropic
import openai
import pytest
from flask import Flask, request
from google import genai

from demo_app.services import serve
from flask_solidloop import Provider
from tests.llm import oracles
from tests.llm.asking import DIALECTS, HISTORY, ask, result, sent, tool, turn_of, user
from tests.llm.recordings import FOLDER, provider_of, splits_of, walk

EXCHANGES = {
    path.stem: json.loads(path.read_bytes()) | {"dialect": path.parent.name}
    for path in (sorted(Path(FOLDER).parent.glob("provider-tools/*/*.json")) if FOLDER else [])
}
FOLLOW_UPS = [n for n, each in EXCHANGES.items() if each["turn"] and n != "responses_citations.1"]
# Their client left out blocks of the reply, so ours are compared with the reply itself.
ABRIDGED = ["responses_file_search.1", "responses_tool_search.1"]
SOURCES = ["web_search_call.action.sources"]  # That one is the host's to ask for.

pytestmark = pytest.mark.skipif(not EXCHANGES, reason="set SOLIDLOOP_RECORDINGS")


def read_by_anthropic(client, is_stream):
    asked = {"model": "m", "max_tokens": 1, "messages": []}
    if is_stream:
        with client.messages.stream(**asked) as stream:
            message = stream.get_final_message()
    else:
        message = client.messages.create(**asked)
    texts = [block for block in message.content if block.type == "text"]
    used = message.usage
    return {
        "text": "".join(block.text for block in texts),
        "calls": [block.name for block in message.content if block.type == "tool_use"],
        "ran": [block.name for block in message.content if block.type == "server_tool_use"],
        "cited": [(c.url, block.text) for block in texts for c in block.citations or ()],
        "tokens": used.input_tokens + used.cache_read_input_tokens + used.output_tokens,
    }


def read_by_responses(client, is_stream):
    if is_stream:
        with client.responses.stream(model="m", input="") as stream:
            response = stream.get_final_response()
    else:
        response = client.responses.create(model="m", input="")
    items = [(item.type, item) for item in response.output]
    parts = [part for kind, item in items if kind == "message" for part in item.content]
    notes = [(note, part.text) for part in parts for note in part.annotations]
    ours = ("message", "reasoning", "function_call")
    return {
        "text": response.output_text,
        "calls": [item.name for kind, item in items if kind == "function_call"],
        "ran": [kind.removesuffix("_call") for kind, _ in items if kind not in ours],
        "cited": [
            (n.url, text[n.start_index : n.end_index]) if n.type == "url_citation" else (None, "")
            for n, text in notes
        ],
        "files": [base64.b64decode(i.result) for k, i in items if k == "image_generation_call"],
        "tokens": response.usage.total_tokens,
    }


def read_by_chat(client, is_stream):
    answer = client.chat.completions.create(model="m", messages=[], stream=is_stream)
    chunks = [each.to_dict() for each in (answer if is_stream else [answer])]
    said = [c["delta" if is_stream else "message"] for each in chunks for c in each["choices"]]
    notes = [note["url_citation"] for each in said for note in each.get("annotations") or ()]
    return {
        "text": "".join(each.get("content") or "" for each in said),
        "cited": [(note["url"], None) for note in notes],
        "tokens": chunks[-1]["usage"]["total_tokens"],
    }


def read_by_gemini(client, is_stream):
    if is_stream:
        chunks = list(client.models.generate_content_stream(model="m", contents="Hi"))
    else:
        chunks = [client.models.generate_content(model="m", contents="Hi")]
    parts = [part for chunk in chunks for part in chunk.parts or ()]
    grounding = chunks[-1].candidates[0].grounding_metadata
    sources = [
        (each.web and each.web.uri) for each in (grounding and grounding.grounding_chunks) or ()
    ]
    supports = (grounding and grounding.grounding_supports) or ()
    return {
        "text": "".join(part.text or "" for part in parts if not part.thought),
        "calls": [part.function_call.name for part in parts if part.function_call],
        "cited": [
            (sources[i], s.segment.text) for s in supports for i in s.grounding_chunk_indices
        ],
        "files": [part.inline_data.data for part in parts if part.inline_data],
        "tokens": chunks[-1].usage_metadata.total_token_count,
    }


def read_by_sdk(exchange, url):
    options, is_stream = {"api_key": "only-for-tests", "base_url": url}, exchange["stream"]
    if exchange["dialect"] == "gemini":
        with genai.Client(api_key="only-for-tests", http_options={"base_url": url}) as client:
            return read_by_gemini(client, is_stream)
    if exchange["dialect"] == "anthropic":
        with anthropic.Anthropic(**options) as client:
            return read_by_anthropic(client, is_stream)
    with openai.OpenAI(**options) as client:
        read = read_by_chat if exchange["dialect"] == "openai" else read_by_responses
        return read(client, is_stream)


@pytest.fixture(scope="module")
def replay_url():
    app = Flask(__name__)

    @app.post("/<name>/<path:rest>")
    def replay(name, rest):
        request.get_data()
        response = EXCHANGES[name]["response"]
        return response["body"], {"content-type": response["content_type"]}

    with serve(app, port=0) as address:
        yield address


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The SDK's types lack a kind of source.
@pytest.mark.parametrize("name", EXCHANGES)
def test_a_reply_is_read_as_the_official_sdk_reads_it(name, replay_url):
    expected = read_by_sdk(EXCHANGES[name], f"{replay_url}/{name}")
    for pieces in splits_of(EXCHANGES[name]):
        reply = ask(provider_of(EXCHANGES[name], pieces))
        cited = [(c.url, c.end and reply.content[c.start : c.end]) for c in reply.citations]
        if (
            EXCHANGES[name]["dialect"] == "gemini"
        ):  # Ours has the sources that no passage names too.
            cited = [each for each in cited if each[1]]
        found = {
            "text": reply.content,
            "calls": [call.name for call in reply.tool_calls],
            # A result whose call was in the turn before has no input.
            "ran": [c.name for c in reply.provider_calls if c.input or "responses" in name],
            "cited": cited,
            "files": [file.data for file in reply.files],
            "tokens": reply.usage.prompt + reply.usage.completion,
        }
        assert {key: found[key] for key in expected} == expected


def leaves(value):
    """Each value with its path. Base64 has two alphabets, and recorded requests only ASCII."""
    return {
        (path, re.sub(r"[^A-Za-z0-9]", "", item) if isinstance(item, str) else item)
        for path, item in walk(value)
        if item and not isinstance(item, dict | list)
    }


def by_the_model(history):
    others = ("user", "system", "tool", "function_call_output")
    return [item for item in history if (item.get("role") or item.get("type")) not in others]


def outline(history):
    """The model's blocks in order, each as its kind, its ids and its signature."""
    marks = ("id", "tool_use_id", "signature", "thoughtSignature", "encrypted_content")
    found = []
    for item in by_the_model(history):
        inner = item.get("parts") or item.get("content")
        for block in inner if isinstance(inner, list) and "type" not in item else [item]:
            kind = block.get("type") or sorted(block.keys() - {"thoughtSignature"})
            own = {leaf for leaf in leaves(block) if len(leaf[0]) <= 2 and leaf[0][-1] in marks}
            found.append((kind, own))
    return found


@pytest.mark.parametrize("name", FOLLOW_UPS)
def test_the_next_request_carries_what_the_accepted_one_did(name):
    exchange = EXCHANGES[name]
    earlier, accepted = EXCHANGES[f"{exchange['conversation']}.0"], exchange["request"]["body"]
    reply = ask(provider_of(earlier))
    if container := reply.native.get("container"):
        container["expires_at"] = "2999-01-01T00:00:00Z"
    after = [*map(result, reply.tool_calls)] or ([] if "paused" in name else [user()])
    params, tools = {"tools": accepted["tools"][:1]}, [tool("ours")]
    ours = sent(provider_of(exchange), user(), turn_of(reply), *after, params=params, tools=tools)

    key = HISTORY[exchange["dialect"]]
    missing = leaves(by_the_model(accepted[key])) - leaves(by_the_model(ours[key]))
    # That client sends text as a string, and makes up a call_id that the API left null.
    assert {path for path, _ in missing} <= {("content",), ("call_id",)}
    assert {text for path, text in missing if path == ("content",)} <= {t for _, t in leaves(ours)}
    blocks = (
        json.loads(earlier["response"]["body"])["output"] if name in ABRIDGED else accepted[key]
    )
    assert outline(ours[key]) == outline(blocks) != []
    for shared in "container", "include":
        assert leaves(accepted.get(shared)) - leaves(ours.get(shared)) <= leaves(SOURCES)
    if "toolConfig" in accepted:
        assert ours["toolConfig"] == {"includeServerSideToolInvocations": True}


@pytest.mark.parametrize("name", EXCHANGES)
def test_a_replayed_turn_fits_the_sdks_types_and_is_plain_text_for_the_others(name):
    exchange = EXCHANGES[name]
    reply = ask(provider_of(exchange))
    history = [user(), turn_of(reply), *map(result, reply.tool_calls), user()]
    oracles.validate(exchange["dialect"], sent(provider_of(exchange), *history))
    opaque = {
        item for path, item in walk(reply.native) if "ignature" in str(path) or "encr" in str(path)
    }
    for dialect in DIALECTS:
        body = sent(Provider("m", dialect=dialect), *history)
        oracles.validate(dialect, body)
        text = " ".join(item for _, item in walk(body) if isinstance(item, str))
        assert not any(blob in text for blob in opaque)
        named = [*(c.url or "" for c in reply.citations), *(c.name for c in reply.provider_calls)]
        assert all(each in text for each in [reply.content, *named])
