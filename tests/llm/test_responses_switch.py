"""Models that take tools only on the Responses API, and models that are gone."""

import httpx
import pytest

from flask_solidloop import Provider
from flask_solidloop.testing import call, script
from tests.llm.asking import follow_up, refusal, stream
from tests.llm.openai_server import tools_refusal

TERRA = "gpt-6.1-terra"
WORDS = tools_refusal(TERRA)


@pytest.fixture(autouse=True)
def _tool(site):
    site.tools.tool(lambda number: "shipped", name="find_order")


def routes(seen):
    return [(endpoint, status) for endpoint, status, _ in seen]


def test_the_refusal_is_paid_once_in_a_process(site, openai):
    agent = site.agent(provider=property(lambda self: Provider(TERRA)))
    first, second = site.run(agent), site.run(agent)
    follow_up(site, first)
    assert (first.output, second.output) == ("It says shipped", "It says shipped")
    assert routes(openai) == [("completions", 400), *[("responses", 200)] * 5]


def test_requests_that_chat_completions_takes_stay_as_they_were(site, openai):
    plain = site.agent("Plain", provider=Provider(TERRA), mcps=[])
    quick = site.agent("Quick", provider=Provider(TERRA, params={"reasoning_effort": "none"}))
    site.run(plain), site.run(quick)
    before = list(openai)
    assert site.run(site.agent(provider=Provider(TERRA))).output == "It says shipped"
    openai.clear()
    site.run(plain), site.run(quick)
    assert openai == before
    assert routes(before) == [("completions", 200)] * 3


def test_params_for_chat_completions_are_translated(site, openai):
    named = {"type": "function", "function": {"name": "find_order"}}
    params = {
        "reasoning_effort": "high",
        "max_completion_tokens": 900,
        "verbosity": "low",
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}}},
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [named]},
        },
        "stream_options": {"include_usage": True},
        "seed": 1,
        "user": "ann",
    }
    assert site.run(site.agent(provider=Provider(TERRA, params=params))).status == "completed"
    body = openai[-1][2]
    assert (body["reasoning"], body["max_output_tokens"]) == ({"effort": "high"}, 900)
    assert body["text"] == {
        "verbosity": "low",
        "format": {"type": "json_schema", "name": "a", "schema": {}},
    }
    assert body["tool_choice"]["tools"] == [{"type": "function", "name": "find_order"}]
    assert body["user"] == "ann"


@pytest.mark.parametrize(
    "answer",
    [
        refusal(f"litellm.BadRequestError: OpenAIException - {WORDS}", 500),
        httpx.Response(400, json={"error": {"message": "Error", "metadata": {"raw": WORDS}}}),
        stream({"error": {"message": WORDS}}),
        refusal(
            "This model is only supported in v1/responses and not in v1/chat/completions.", 404
        ),
    ],
)
def test_the_refusal_is_known_as_gateways_pass_it_on(site, answer):
    agent = site.agent(provider=Provider(TERRA, base_url="https://gateway.test/team/openai"))
    model = script(agent, answer, call("find_order", number=1), "Shipped.")
    assert site.run(agent).output == "Shipped."
    assert model.http_requests[-1].url == "https://gateway.test/team/openai/responses"


def test_a_gateway_without_responses_fails_with_the_way_out(site):
    agent = site.agent()
    script(agent, refusal(WORDS), httpx.Response(404))
    assert "params={'reasoning_effort': 'none'}" in site.run(agent).error


def test_a_named_dialect_is_kept(site, openai):
    site.run(site.agent("Other", provider=Provider(TERRA)))
    loop = site.run(site.agent(provider=Provider(TERRA, dialect="openai")))
    assert "Leave dialect= out" in loop.error


def test_a_retired_models_error_says_what_to_do(site, openai):
    loop = site.run(site.agent(provider=Provider("gpt-5")))
    assert "'gpt-5' is retired" in loop.error
    assert "a current model, then resume()" in loop.error


def solidloop(site, *words):
    return site.app.test_cli_runner().invoke(args=["solidloop", *words])


def test_verify_reasoning_goes_along(site, openai):
    site.agent(provider=Provider(TERRA))
    assert "The model did not reason" in solidloop(site, "verify-reasoning", "Support").output
    assert routes(openai) == [("completions", 400), ("responses", 200), ("responses", 200)]


def test_the_doctor_tries_each_provider_once_and_only_when_online(site, openai):
    site.agent(provider=Provider(TERRA), fallbacks=[Provider("gpt-6.1-sol"), Provider("gpt-5")])
    site.agent("Same", provider=Provider(TERRA))
    site.agent("ByLoop", provider=property(lambda self: self.loop))
    assert (solidloop(site, "doctor", "agents").exit_code, openai) == (0, [])

    run = solidloop(site, "doctor", "agents", "--online")
    lines = [" ".join(line.split()) for line in run.output.splitlines() if " providers " in line]
    assert lines[:3] == [
        "ok providers gpt-6.1-terra (Support) called a tool.",
        "ok providers gpt-6.1-sol (Support) called a tool.",
        "warning providers gpt-6.1-sol (Support) will be shut down on 2027-06-30.",
    ]
    assert lines[3].startswith("fault providers gpt-5 (Support): HTTP 404")
    assert lines[4:] == ["skipped providers ByLoop's providers depend on its loop."]
    assert run.exit_code == 1


def test_the_doctor_reads_anthropics_list_and_warns_of_a_model_that_calls_no_tool(site):
    def answer(request):
        if request.url.path == "/v1/models" and request.headers["x-api-key"] == "k":
            return httpx.Response(200, json={"data": [{"id": "m", "retires_at": "2027-02-01T00Z"}]})
        return httpx.Response(200, json={"content": [{"type": "text", "text": "Sunny."}]})

    transport = httpx.MockTransport(answer)
    site.agent(provider=Provider("m", dialect="anthropic", api_key="k", transport=transport))
    run = solidloop(site, "doctor", "agents", "--online")
    assert "did not call the tool" in run.output
    assert "will be shut down on 2027-02-01" in run.output
    assert run.exit_code == 0
