"""A real model behind each of llama.cpp's three APIs. docs/providers.md says how to run it."""

import os

import pytest

from tests.harness.processes import Workers
from tests.harness.site import said
from tests.llm.worker_app import Forecaster

URL = os.environ.get("SOLIDLOOP_LLAMA_URL")

pytestmark = [pytest.mark.opt_in, pytest.mark.skipif(not URL, reason="set SOLIDLOOP_LLAMA_URL")]


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("dialect", ["openai", "anthropic", "openai_responses"])
def test_a_model_calls_a_tool_and_answers_from_its_result(site, tmp_path, dialect, stream):
    site.solidloop.agent(Forecaster)
    limit = "max_output_tokens" if dialect == "openai_responses" else "max_tokens"
    provider = {"model": "local", "dialect": dialect, "base_url": URL, "stream": stream}
    provider["params"] = {"temperature": 0, limit: 100}
    with Workers("tests.llm.worker_app", site.url, tmp_path) as workers:
        workers.ready("--threads=1")
        loop = site.start(Forecaster, "What is the weather in Paris?", state=provider).wait(150)

    assert (loop.status, loop.error) == ("completed", None)
    [made] = loop.tool_calls
    print(*said(loop), (made.name, made.arguments), sep="\n")
    assert (made.name, made.arguments) == ("get_weather", {"city": "Paris"})
    assert "17" in loop.output
    for message in loop.messages[1::2]:
        assert min(message.tokens_prompt, message.tokens_completion, message.ttft, message.tps) > 0
