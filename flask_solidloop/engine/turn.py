"""What a model middleware is given."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flask_solidloop.llm.chat import ModelRequest, Reply
from flask_solidloop.llm.provider import Provider

if TYPE_CHECKING:
    from flask_solidloop.engine.turn_step import TurnStep
    from flask_solidloop.store.models import Loop


class Turn:
    """One request to a model. Change `request` before `call_next(turn)`, and `reply` after it."""

    def __init__(self, step: TurnStep, provider: Provider) -> None:
        self.agent: Any = step.agent
        self.provider = provider
        self.request = ModelRequest()
        """A copy: a change to it goes out once, and is not stored in the history."""
        self.reply: Reply | None = None
        """Set it and leave out `call_next` to answer without the model."""
        self._step = step

    def __repr__(self) -> str:
        return f"<Turn of loop {self._step.loop.id}>"

    @property
    def loop(self) -> Loop:
        return self._step.agent.loop

    @property
    def is_compaction(self) -> bool:
        """Whether the request asks for a summary of the history."""
        return self._step.cut is not None
