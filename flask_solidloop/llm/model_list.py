"""Reads a provider's list of models, for the day on which one is shut down."""

import re
from contextlib import closing, suppress

import httpx

from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.http_connection import HttpConnection
from flask_solidloop.llm.incoming import ResponseReader
from flask_solidloop.llm.outgoing import http_request
from flask_solidloop.llm.provider import Provider, key_of
from flask_solidloop.llm.provider_errors import ProviderError

_ENDPOINT = re.compile(r"/(chat/completions|responses|messages)$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def shutdown_date(provider: Provider) -> str | None:
    """OpenAI's `shutdown_date` or Anthropic's `retires_at`, as YYYY-MM-DD, if one is listed."""
    key = key_of(provider, required=False)
    post = http_request(provider, ModelRequest(headers=provider.headers), key)
    path, replaced = _ENDPOINT.subn("/models", post.url.path)
    if not replaced:
        return None
    url = post.url.copy_with(path=path)
    if provider.dialect.name == "anthropic":
        url = url.copy_add_param("limit", 1000)
    headers = {name: value for name, value in post.headers.items() if "content-" not in name}
    connection = (
        HttpConnection(provider.transport) if provider.transport else HttpConnection.to(url)
    )
    try:
        request = httpx.Request("GET", url, headers=headers, extensions=post.extensions)
        with (
            closing(connection.send(request)) as response,
            suppress(ProviderError, LookupError, TypeError, AttributeError),
        ):
            models = {model["id"]: model for model in ResponseReader(response).document()["data"]}
            entry = models[provider.model]
            date = _DATE.match(entry.get("shutdown_date") or entry.get("retires_at") or "")
            return date[0] if date else None
    finally:
        connection.release()
    return None
