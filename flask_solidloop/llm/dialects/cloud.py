"""What Claude on Bedrock and Claude on Vertex have in common."""

from __future__ import annotations

import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import Any

import httpx

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.dialect import JSON, Target
from flask_solidloop.llm.dialects.anthropic import Anthropic

UNSET = "not-set"
"""Stands for a missing region or project in the URL, so that a scripted model needs neither."""


class CloudDialect(Anthropic):
    """Anthropic's Messages API at a cloud, whose own library supplies the credentials."""

    key_variables: tuple[str, ...] = ()  # type: ignore[assignment]
    own_hosts: re.Pattern[str]
    """The cloud's endpoints for this API, private ones among them."""
    has_own_credentials: bool
    """Whether credentials were named in code, so that they may go to any `base_url`."""

    @abstractmethod
    def check(self, *, signs_in: bool) -> None:
        """Raise `ConfigurationError` for a missing setting or extra. It uses no network."""

    @abstractmethod
    def sign_in(self, request: httpx.Request) -> None:
        """Add the cloud's credentials to a finished request. It may have to fetch them."""

    def headers(self, target: Target, api_key: str | None) -> dict[str, str]:
        bearer = {"authorization": f"Bearer {api_key}"} if api_key else {}
        return {"accept": "application/json"} | bearer

    def adapt(self, body: JSON, headers: dict[str, str]) -> JSON:
        """Return the cloud's form of a body that has its `params`. It may remove `headers`."""
        body = {key: value for key, value in body.items() if key != "model"}
        # The clouds refuse a breakpoint at the top level, so it goes where that one would land.
        if (marker := body.pop("cache_control", None)) and body.get("messages"):
            *earlier, last = body["messages"]
            body["messages"] = [*earlier, last | {"content": _marked(last["content"], marker)}]
        return body

    def unframe(self, response: httpx.Response, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """The response's body as JSON or as server-sent events."""
        return chunks

    def carry(self, blocks: Any, reasoning: str, request: ModelRequest) -> Any:
        strategies = request.reasoning_strategies or ()
        if "anthropic_signed" in strategies:
            request = replace(request, reasoning_strategies=[*strategies, f"{self.name}_signed"])
        return super().carry(blocks, reasoning, request)


def first_set(given: str | None, *variables: str) -> str | None:
    """The value given in code, or else that of the first environment variable that has one."""
    return given or next(filter(None, map(os.environ.get, variables)), None)


def checked_region(region: str | None) -> str:
    """The region, or `UNSET`. It becomes part of a host's name, so it may hold nothing else."""
    if region and not (isinstance(region, str) and re.fullmatch(r"[a-z0-9-]+", region)):
        raise ConfigurationError(f"{region!r} is no region's name: a-z, 0-9 and hyphens only.")
    return region or UNSET


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a cloud's library on first use, or say which extra has it."""
    try:
        return import_module(module)
    except ImportError:
        raise ConfigurationError(
            f'The {extra} dialect needs its extra: install "flask-solidloop[{extra}]".'
        ) from None


def _marked(blocks: Any, marker: JSON) -> Any:
    """A copy of the blocks with a cache breakpoint on the last that can have one."""
    for position in reversed(range(len(blocks) if isinstance(blocks, list) else 0)):
        if blocks[position].get("type") not in ("thinking", "redacted_thinking"):
            marked = blocks[position] | {"cache_control": marker}
            return [*blocks[:position], marked, *blocks[position + 1 :]]
    return blocks
