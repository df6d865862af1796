"""The interface between a loop and one family of model APIs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

from flask_solidloop.llm.chat import ModelRequest, Reply

JSON: TypeAlias = dict[str, Any]
OnText: TypeAlias = Callable[[Literal["content", "reasoning", "arguments"], str], None]

DONE: Final[JSON] = {"type": "[DONE]"}
"""Stands for a stream's `data: [DONE]`, which is not JSON."""


@dataclass(frozen=True, slots=True)
class Target:
    """Where a request goes: the `base_url`, the `model`, and whether to `stream` the reply."""

    base_url: str
    """Without a trailing slash, a query or credentials."""
    model: str
    stream: bool


class Dialect(ABC):
    """The base class of a model API's format. It does no I/O and keeps no state.

    The requests that it is given are already fit to send: tool names and call ids are portable,
    arguments are JSON objects, and `message.native` is only ever what this provider wrote.
    """

    name: str
    base_url: str | None = None
    """The address when the provider and the environment give none."""
    base_url_variable: str | None = None
    key_variables: tuple[str, ...] = ()
    structured_output: bool = False
    """Whether `encode` sends `request.output_schema`. If not, the system prompt gets it."""

    @abstractmethod
    def url(self, target: Target) -> str:
        """The URL to POST to for `target`. The query of `base_url` is added afterwards."""

    def headers(self, target: Target, api_key: str | None) -> dict[str, str]:
        """The headers to send to `target`. By default, `api_key` as a bearer token."""
        return {"authorization": f"Bearer {api_key}"} if api_key else {}

    @abstractmethod
    def encode(self, request: ModelRequest, target: Target) -> JSON:
        """The JSON body that sends `request` to `target`, with the history as its last key.

        `request.params` are merged in afterwards.
        """

    @abstractmethod
    def decode(self, body: JSON) -> Reply:
        """Read the `body` of a reply that came in one piece."""

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        """Read a streamed reply. Raise a transient `ProviderError` if it ends too soon.

        Args:
            events: Each server-sent event's data, parsed.
            on_text: Call it with the kind and the text of each piece, as it arrives.
        """
        raise NotImplementedError(f"{type(self).__name__} reads no streams. Pass stream=False.")

    def carry(self, blocks: Any, reasoning: str, request: ModelRequest) -> Any:
        """Return the part of a past turn's native blocks to send back, or `None`.

        Args:
            blocks: That turn's `native["blocks"]`.
            reasoning: Its reasoning, as text.
            request: The request being built, whose `reasoning_strategies` decide.
        """
        strategies = request.reasoning_strategies or ()
        return blocks if "echo" in strategies or f"{self.name}_signed" in strategies else None

    def learn(self, refusal: str, request: ModelRequest) -> str | None:
        """Name what to do differently after a 400 or 422, or return `None` to let it fail.

        Args:
            refusal: The provider's words.
            request: What was refused. It is sent again with that name in its `quirks`.
        """
        return None
