"""What a model middleware is given."""

from copy import deepcopy
from typing import Any

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest, Reply
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.tool_params import without_tools
from flask_solidloop.llm.xml_calls import extract_xml_calls
from flask_solidloop.middleware.stack import Next
from flask_solidloop.store.models import Loop


class Turn:
    """One request to a model. Change `request` before `call_next(turn)`, and `reply` after it."""

    def __init__(self, agent: Any, provider: Provider) -> None:
        self.agent = agent
        """The instance of your `Agent` for this step."""
        self.request = ModelRequest()
        """A copy: a change to it goes out once, and is not stored in the history."""
        self.reply: Reply | None = None
        """Set it and leave out `call_next` to answer without the model."""
        self.is_compaction = False
        """Whether the request asks for a summary of the history."""
        self._provider = provider
        self._has_provider_settings = False

    def __repr__(self) -> str:
        return f"<Turn of {self.agent.name}>"

    @property
    def loop(self) -> Loop:
        """The loop that this turn belongs to."""
        loop: Loop = self.agent.loop
        return loop

    @property
    def provider(self) -> Provider:
        """Assign another to send this turn there, with its own `params` and `headers`."""
        return self._provider

    @provider.setter
    def provider(self, provider: Provider) -> None:
        if not isinstance(provider, Provider):
            raise ConfigurationError(f"turn.provider takes a Provider, not {provider!r}.")
        previous, self._provider = self._provider, provider
        if self._has_provider_settings:
            request = self.request
            self._set_params(_rebased(request.params, previous.params, deepcopy(provider.params)))
            request.headers = _rebased(request.headers, previous.headers, provider.headers)

    def _set_params(self, params: dict[str, Any]) -> None:
        self.request.params = without_tools(params) if self.is_compaction else params


def set_request(turn: Turn, provider: Provider, request: ModelRequest) -> None:
    """Give the turn this provider and request, and add the provider's params and headers."""
    turn._provider, turn.request, turn._has_provider_settings = provider, request, True
    turn._set_params(deepcopy(provider.params) | request.params)
    request.headers = provider.headers | request.headers


def parse_xml_tool_calls(turn: Turn, call_next: Next[Turn]) -> None:
    """A middleware that turns each `<tool_call>` in `turn.reply` into a real call.

    Add it with `stack.use(parse_xml_tool_calls)`, for a model that writes its calls in its text.
    The stack supplies `call_next`.
    """
    call_next(turn)
    if turn.reply and not turn.is_compaction:
        extract_xml_calls(turn.reply, turn.request.tools)


def _rebased(edited: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """`new`, with what layers added or changed when they made `edited` from `old`."""
    result = dict(new)
    for key, value in edited.items():
        if key in old and value == old[key]:
            continue
        if isinstance(value, dict) and isinstance(old.get(key), dict):
            value = _rebased(value, old[key], new.get(key) or {})
        result[key] = value
    return result
