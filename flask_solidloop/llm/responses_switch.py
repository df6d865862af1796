"""Sends to the Responses API the requests that a model refuses on chat completions."""

import re
from copy import copy
from dataclasses import replace
from typing import Any

from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.dialect import JSON
from flask_solidloop.llm.dialects import DIALECTS
from flask_solidloop.llm.provider import Provider, names_dialect
from flask_solidloop.llm.quirks import scoped

ASKS_FOR_RESPONSES = re.compile(
    r"\b(use|only (supported|available) (in|on|via|through)) (the )?"
    r"\W?(v1/responses|responses api)",
    re.I,
)
_QUIRK = "use_responses"
_MOVED = {
    "max_tokens": ["max_output_tokens"],
    "max_completion_tokens": ["max_output_tokens"],
    "reasoning_effort": ["reasoning", "effort"],
    "verbosity": ["text", "verbosity"],
    "response_format": ["text", "format"],
}
# Responses has no such options. `stop` is not listed: an answer that ran past it would be wrong,
# so the provider is left to refuse it.
_DROPPED = {
    *("frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "seed"),
    *("modalities", "n", "prediction", "stream_options"),
}


def switch_quirk(provider: Provider, request: ModelRequest) -> str:
    """The quirk that marks this kind of request as refused: it varies with tools and effort."""
    effort = request.params.get("reasoning_effort")
    return scoped(provider, f"{_QUIRK} tools={bool(request.tools)} effort={effort}")


def is_switch_quirk(line: str) -> bool:
    return f": {_QUIRK} " in line


def switched(provider: Provider, request: ModelRequest) -> tuple[Provider, ModelRequest]:
    """The provider and the request, in the Responses dialect if chat completions refused such."""
    if names_dialect(provider) or switch_quirk(provider, request) not in request.quirks:
        return provider, request
    provider = copy(provider)
    provider.dialect = DIALECTS["openai_responses"]
    return provider, replace(request, params=_translated(request.params))


def _translated(params: JSON) -> JSON:
    result = {key: value for key, value in params.items() if key not in {*_MOVED, *_DROPPED}}
    for key in result.keys() & {"tools", "tool_choice"}:
        result[key] = _unwrapped(result[key])
    for key, (outer, *inner) in _MOVED.items():
        if (value := _unwrapped(params.get(key))) is not None:
            result[outer] = {**(result.get(outer) or {}), inner[0]: value} if inner else value
    return result


def _unwrapped(value: Any) -> Any:
    """Chat completions has `{"type": "x", "x": {...}}` where Responses has `{"type": "x", ...}`."""
    if isinstance(value, list):
        return [_unwrapped(item) for item in value]
    if not isinstance(value, dict) or not isinstance(value.get(value.get("type")), dict):
        return value
    fields = {"type": value["type"], **value[value["type"]]}
    return fields | ({"tools": _unwrapped(fields["tools"])} if "tools" in fields else {})
