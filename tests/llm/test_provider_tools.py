"""Tools that the provider runs, citations and generated files, through whole loops."""

import base64
import json

import httpx
import pytest
from flask import Flask, request

from demo_app.services import serve
from flask_solidloop import Citation, Compaction, Document, Image, Provider
from flask_solidloop.testing import run_jobs, script
from tests.admin.visitor import Visitor
from tests.harness.model import Gate
from tests.harness.processes import Workers
from tests.llm.asking import sent, user

PNG = b"\x89PNG\r\n" + bytes(range(256)) * 4
PNG_64 = base64.b64encode(PNG).decode()
SEARCH = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
USE = {
    "type": "server_tool_use",
    "id": "srvtoolu_1",
    "name": "web_search",
    "input": {"query": "tea"},
}
PAGE = {"url": "https://tea.test/green", "title": "Green <tea>"}
FOUND = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "encrypted_content": "OPAQUE" * 200, **PAGE}],
}
CITED = {
    "type": "web_search_result_location",
    "cited_text": "80 °C",
    "encrypted_index": "i",
    **PAGE,
}


def claude(*content, stop="end_turn", **more):
    usage = {"input_tokens": 10, "output_tokens": 5}
    blocks = [{"type": "text", "text": each} if isinstance(each, str) else each for each in content]
    return httpx.Response(200, json={"content": blocks, "stop_reason": stop, "usage": usage} | more)


def searched(**cited):
    return claude(
        USE, FOUND, "Use ", {"type": "text", "text": "80 °C", "citations": [CITED | cited]}
    )


def responses(*output):
    return httpx.Response(200, json={"status": "completed", "output": list(output)})


def gemini(*parts):
    return httpx.Response(200, json={"candidates": [{"content": {"parts": list(parts)}}]})


def chat(**message):
    return httpx.Response(200, json={"choices": [{"message": message, "finish_reason": "stop"}]})


def agent_on(site, dialect, params=SEARCH, **settings):
    return site.agent(provider=Provider("m", dialect=dialect, params=params), **settings)


def say(site, loop, text="And?"):
    site.commit(loop.send(text))
    run_jobs()


def test_a_search_is_stored_cited_and_shown(site):
    script(agent := agent_on(site, "anthropic"), searched())
    answer = site.run(agent).messages[-1]
    assert answer.citations == [Citation(PAGE["url"], PAGE["title"], "80 °C", None, 4, 9)]
    [ran] = answer.provider_calls
    assert (ran.name, json.loads(ran.input), json.loads(ran.output)) == (
        "web_search",
        {"query": "tea"},
        [PAGE],
    )
    fork = answer.loop.fork(answer)
    assert fork.messages[-1].citations == answer.citations


@pytest.mark.parametrize(("url", "is_link"), [(PAGE["url"], True), ("javascript:alert(1)", False)])
def test_the_admin_shows_them_as_text_and_links_only_to_the_web(site, url, is_link):
    site.solidloop.admin_auth(lambda request: True)
    script(agent := agent_on(site, "anthropic"), searched(url=url))
    page = Visitor(site).page(f"/loops/{site.run(agent).id}")
    assert ("The provider ran web_search" in page.text, "Green <tea>" in page.text) == (True, True)
    assert (url in page.values("href")) == is_link


def test_a_layer_that_edits_the_text_leaves_no_wrong_span(site):
    @site.solidloop.llm_middlewares.use
    def greet(turn, call_next):
        call_next(turn)
        turn.reply.content = f"Hello! {turn.reply.content}"

    script(agent := agent_on(site, "anthropic"), searched())
    assert site.run(agent).messages[-1].citations == [Citation(*PAGE.values(), "80 °C")]


@pytest.mark.slow
def test_a_paused_search_goes_on_with_the_same_bytes_after_a_kill(site, tmp_path):
    server, gate, bodies = Flask(__name__), Gate(), []

    @server.post("/v1/messages")
    def answer():
        bodies.append(request.get_data())
        if len(bodies) == 2:
            gate.wait()
        return (claude(FOUND, "Done.") if bodies[1:] else claude(USE, stop="pause_turn")).json()

    config = {"MODEL_URL": site.enter_context(serve(server, 0))}
    config["PROVIDER"] = {"dialect": "anthropic", "params": SEARCH}
    workers = site.enter_context(Workers("tests.jobs.app", site.url, tmp_path, **config))
    site.callback(gate.open)
    victim, loop = workers.ready(), site.start(site.agent())
    gate.reached()
    workers.ready()
    victim.kill()
    assert loop.wait(30).output == "Done."
    _, cut_off, repeated = bodies
    assert (repeated, json.loads(repeated)["messages"][-1]["content"]) == (cut_off, [USE])


def test_a_compaction_keeps_what_was_found_and_never_parts_a_search_from_its_result(site):
    agent = agent_on(site, "anthropic", compaction=Compaction(at_tokens=500, keep_tokens=1))
    turns = iter([searched(), claude(USE, stop="pause_turn"), claude(FOUND, stop="pause_turn")])
    summaries = []

    def answer(body):
        if "tools" in body:
            return next(turns, "Done.")
        summaries.append(json.dumps(body))
        return "A summary."

    model = script(agent, *[answer] * 10)
    say(site, loop := site.run(agent))
    assert loop.output == "Done."
    assert (PAGE["url"] in "".join(summaries), "OPAQUE" in "".join(summaries)) == (True, False)
    assert model.requests[-1]["messages"][-1]["content"] == [USE, FOUND]


def test_blocks_that_the_provider_no_longer_takes_go_as_text(site):
    refusal = {"error": {"message": "Invalid `encrypted_index` in `citations`"}}
    agent = agent_on(site, "anthropic")
    model = script(agent, searched(), httpx.Response(400, json=refusal), "Yes.")
    say(site, loop := site.run(agent))
    [block] = model.requests[-1]["messages"][1]["content"]
    assert (loop.output, f"[Source: Green <tea> {PAGE['url']}]" in block["text"]) == ("Yes.", True)


@pytest.mark.parametrize(
    ("expires", "refuses", "containers"),
    [("2999", False, ["c1"]), ("2020", False, [None]), ("2999", True, ["c1", None])],
)
def test_a_container_is_used_again_while_it_lasts(site, expires, refuses, containers):
    first = claude("Ran.", container={"id": "c1", "expires_at": f"{expires}-01-01T00:00:00Z"})
    gone = [httpx.Response(400, json={"error": {"message": "Container not found"}})] * refuses
    model = script(agent := agent_on(site, "anthropic"), first, *gone, "Yes.")
    say(site, site.run(agent))
    assert [body.get("container") for body in model.requests[1:]] == containers


@pytest.mark.parametrize(
    ("dialect", "reply", "goes_back"),
    [
        ("gemini", gemini({"inlineData": {"mimeType": "image/png", "data": PNG_64}}), True),
        (
            "openai_responses",
            responses({"type": "image_generation_call", "id": "ig_1", "result": PNG_64}),
            True,
        ),
        ("openai", chat(images=[{"image_url": {"url": f"data:image/png;base64,{PNG_64}"}}]), False),
    ],
)
def test_an_image_is_part_of_the_content_and_stored_once(site, dialect, reply, goes_back):
    model = script(agent := agent_on(site, dialect, {}), reply, "Yes.")
    loop = site.run(agent)
    assert (loop.status, loop.messages[-1].content) == ("completed", [Image(PNG, "image/png")])
    say(site, loop)
    again = json.dumps(model.requests[1])
    assert (PNG_64 in again, "[Made a file: image/png]" in again) == (goes_back, not goes_back)
    assert PNG_64 in next(event.response for event in loop.events if event.kind == "model")
    stored = "SELECT request_change || response_body FROM solid_loop.events"
    assert not any(PNG_64.encode() in body for (body,) in site.sql(stored))


CODE_RESULT = {
    "type": "bash_code_execution_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": {"type": "bash_code_execution_result", "content": [{"file_id": "../f1"}]},
}
NOTE = {"type": "container_file_citation", "container_id": "c1", "file_id": "f1"}
WITH_FILE = {"type": "message", "content": [{"text": "Here.", "annotations": [NOTE]}]}


@pytest.mark.parametrize("status", [200, 404])
@pytest.mark.parametrize(
    ("dialect", "reply", "path"),
    [
        ("anthropic", claude(CODE_RESULT, "Here."), b"/v1/files/%2E%2E%2Ff1/content"),
        ("openai_responses", responses(WITH_FILE), b"/v1/containers/c1/files/f1/content"),
    ],
)
def test_a_file_that_the_provider_holds_is_fetched_or_named(site, dialect, reply, path, status):
    headers = {"content-type": "text/csv", "content-disposition": 'attachment; filename="a.csv"'}

    def serve(request):
        if request.method == "POST":
            return httpx.Response(200, content=reply.content)
        assert (request.url.raw_path, "the-key" in str(request.headers.raw)) == (path, True)
        return httpx.Response(status, headers=headers, content=b"a,b")

    options = {"api_key": "the-key", "transport": httpx.MockTransport(serve)}
    answer = site.run(site.agent(provider=Provider("m", dialect=dialect, **options))).messages[-1]
    if status == 200:
        assert answer.content == ["Here.", Document(b"a,b", "text/csv", "a.csv")]
    else:
        assert (answer.content, answer.provider_calls[-1].name) == ("Here.", "file_not_fetched")


@pytest.mark.parametrize(
    ("dialect", "reply"),
    [
        ("anthropic", claude({"type": "hologram", "depth": 3}, "Hi.")),
        (
            "openai_responses",
            responses(
                {"type": "hologram", "depth": 3}, {"type": "message", "content": [{"text": "Hi."}]}
            ),
        ),
        ("gemini", gemini({"hologram": {"depth": 3}}, {"text": "Hi."})),
        ("openai", chat(content=[{"type": "hologram", "depth": 3}, {"text": "Hi."}])),
    ],
)
def test_a_part_of_an_unknown_kind_is_kept_and_named(site, dialect, reply):
    model = script(agent := agent_on(site, dialect, {}), reply, "Yes.")
    loop = site.run(agent)
    [part] = loop.messages[-1].provider_calls
    assert (loop.output, part.name, json.loads(part.output)["depth"]) == ("Hi.", "hologram", 3)
    say(site, loop)
    assert ('"depth": 3' in json.dumps(model.requests[1])) == (dialect != "openai")


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        ("claude-haiku-4-5-20251001", 64_000),
        ("us.anthropic.claude-sonnet-4-5-20250929-v1:0", 64_000),
        ("claude-opus-4-6@20260205", 128_000),
        ("claude-sonnet-5", 128_000),
        ("claude-opus-4-20250514", 16_384),
        ("qwen3", 16_384),
    ],
)
def test_max_tokens_is_what_the_model_allows(model, limit):
    assert sent(Provider(model, dialect="anthropic"), user())["max_tokens"] == limit


def test_max_tokens_is_lowered_where_that_is_refused(site):
    agent = site.agent(provider=Provider("claude-sonnet-5", dialect="anthropic"))
    refusal = httpx.Response(400, json={"error": {"message": "max_tokens: 128000 > 32000"}})
    model = script(agent, refusal, "Hi.")
    assert (site.run(agent).output, model.requests[1]["max_tokens"]) == ("Hi.", 16_384)
