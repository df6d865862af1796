"""Checks a request's body against the types of the provider's official SDK."""

import json
from functools import cache

from pydantic import ConfigDict, TypeAdapter


@cache
def _adapter(dialect):
    if dialect == "anthropic":
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    elif dialect == "openai":
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsStreaming as Params,
        )
    else:
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsStreaming as Params,
        )
    return TypeAdapter(list[Params], config=ConfigDict(extra="forbid"))


def _exhaust(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        value = value.values()
    if hasattr(value, "__iter__") and not isinstance(value, str):
        for item in value:
            _exhaust(item)


def validate(dialect, body):
    if dialect != "gemini":
        _exhaust(_adapter(dialect).validate_python([body | {"stream": True}]))
        return
    from google.genai import types

    rest = dict(body)
    for content in rest.pop("contents"):
        types.Content.model_validate_json(json.dumps(content))
    types.GenerateContentConfig.model_validate(rest.pop("generationConfig", {}) | rest)


def validate_as_sent(url, body):
    """Leaves out the keys under which other servers than OpenAI's take reasoning."""
    endings = {"completions": "openai", "responses": "openai_responses", "messages": "anthropic"}
    dialect = endings.get(url.path.rpartition("/")[2], "gemini")
    if dialect == "openai":
        plain = [{k: v for k, v in m.items() if "reasoning" not in k} for m in body["messages"]]
        body = body | {"messages": plain}
    validate(dialect, body)
