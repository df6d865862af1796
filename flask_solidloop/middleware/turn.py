"""What a model middleware is given."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from flask_solidloop.engine.steps.turn import admission, compaction
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest, Reply
from flask_solidloop.llm.provider import Provider

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.step import TurnStep
    from flask_solidloop.store.models import Loop


class Turn:
    """One request to a model. Change `request` before `call_next(turn)`, and `reply` after it."""

    def __init__(self, step: TurnStep, provider: Provider) -> None:
        self.agent: Any = step.agent
        self.request = ModelRequest()
        """A copy: a change to it goes out once, and is not stored in the history."""
        self.reply: Reply | None = None
        """Set it and leave out `call_next` to answer without the model."""
        self._step = step
        self._provider = provider
        self._has_provider_settings = False

    def __repr__(self) -> str:
        return f"<Turn of loop {self._step.loop.id}>"

    @property
    def provider(self) -> Provider:
        """Assign another to send this turn there, with its own `params` and `headers`."""
        return self._provider

    @provider.setter
    def provider(self, provider: Provider) -> None:
        if not isinstance(provider, Provider):
            raise ConfigurationError(f"turn.provider takes a Provider, not {provider!r}.")
        admission.require_prices(self._step, provider)
        previous, self._provider = self._provider, provider
        if self._has_provider_settings:
            request = self.request
            self._set_params(_rebased(request.params, previous.params, deepcopy(provider.params)))
            request.headers = _rebased(request.headers, previous.headers, provider.headers)

    @property
    def loop(self) -> Loop:
        return self._step.agent.loop

    @property
    def is_compaction(self) -> bool:
        """Whether the request asks for a summary of the history."""
        return self._step.cut is not None

    def _add_provider_settings(self) -> None:
        self._set_params(deepcopy(self.provider.params) | self.request.params)
        self.request.headers = self.provider.headers | self.request.headers
        self._has_provider_settings = True

    def _set_params(self, params: dict[str, Any]) -> None:
        unwanted = compaction.TOOL_PARAMS if self.is_compaction else ()
        self.request.params = {key: value for key, value in params.items() if key not in unwanted}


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
