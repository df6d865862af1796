"""A server on loopback that refuses what OpenAI refuses, and otherwise calls a tool it knows."""

import json

import httpx
from flask import Flask, request

from flask_solidloop.testing import Script, call
from tests.llm import oracles
from tests.llm.bodies import history_in, results_in

MODELS = {"gpt-6.1-terra": None, "gpt-6.1-sol": "2027-06-30"}
ARGUMENTS = {"find_order": {"number": 1001}, "get_weather": {"city": "Paris"}, "checkpoint": {}}


def tools_refusal(model):
    return (
        f"Function tools with reasoning_effort are not supported for {model} in "
        "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort "
        "to 'none'."
    )


def create_openai():
    """`app.seen` has the last part of the path, the status and the body of each POST."""
    app = Flask(__name__)
    app.seen = []

    @app.get("/v1/models")
    def models():
        return {"data": [{"id": name, "shutdown_date": day} for name, day in MODELS.items()]}

    @app.post("/v1/chat/completions")
    @app.post("/v1/responses")
    def answer():
        response = app.make_response(_answer(request.json))
        app.seen.append((request.path.rpartition("/")[2], response.status_code, request.json))
        return response

    return app


def _answer(body):
    model, is_chat = body["model"], request.path.endswith("completions")
    if model not in MODELS:
        words = f"The model `{model}` does not exist or you do not have access to it."
        return _error(404, words, code="model_not_found")
    try:
        oracles.validate("openai" if is_chat else "openai_responses", body)
    except ValueError as error:
        return _error(400, f"Unknown parameter: {error}")
    if is_chat and body.get("tools") and body.get("reasoning_effort") != "none":
        return _error(400, tools_refusal(model), param="reasoning_effort")
    offered = json.dumps(body.get("tools"))
    if results := list(results_in(history_in(body))):
        reply = f"It says {results[-1][1]}"
    else:
        reply = next((call(n, **a) for n, a in ARGUMENTS.items() if f'"{n}"' in offered), "Hello.")
    response = Script(reply).handle_request(httpx.Request("POST", request.url, json=body))
    return response.read(), {"content-type": response.headers["content-type"]}


def _error(status, words, **fields):
    return {"error": {"message": words, "type": "invalid_request_error", **fields}}, status
