"""What a turn will send, a history or a request for a summary, sized for one provider's window."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from flask_solidloop.content import attachments_of
from flask_solidloop.engine.steps.turn import compaction, output, prompt_history
from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.provider import Provider

if TYPE_CHECKING:
    from flask_solidloop.engine.steps.turn.step import TurnStep


class Replan(BaseException):
    """Unwinds the layers to `message_building`, which runs them again with this plan."""

    def __init__(self, plan: RequestPlan) -> None:
        self.plan = plan


class RequestPlan:
    def __init__(
        self, step: TurnStep, provider: Provider, earlier: RequestPlan | None = None
    ) -> None:
        self._step = step
        learned = prompt_history.learned_window(step.loop.quirks, provider)
        self._history = history = prompt_history.History(step.memory, provider.window, learned)
        self._windows_tried: set[int | None] = {history.window}
        self._windows_tried |= earlier._windows_tried if earlier else set()
        rule = step.settings.compaction if step.may_compact else None
        self.cut: int | None = None
        """In a compaction, the first position that the summary does not stand for."""
        self.summarises_files = False
        if head := compaction.head_of(history, rule, learned):
            self.cut = head[-1].position + 1
            self.summarises_files = any(attachments_of(entry.message.content) for entry in head)
            self._messages = [compaction.transcript_of(history, head)]
            self.estimate = prompt_history.tokens_of(self._messages[0])
        else:
            self._messages, self.estimate = history.messages(), history.estimate
        self._provider = provider

    def fill(self, request: ModelRequest) -> None:
        settings = self._step.settings
        request.messages = list(self._messages)
        if self.cut is not None:
            request.system = compaction.INSTRUCTIONS
            return
        request.system, request.tools = self._history.system, self._history.tools
        request.reasoning_strategies = settings.reasoning_strategies
        if settings.output_type:
            request.output_schema = output.schema(settings.output_type)

    def check_fits(self, provider: Provider) -> None:
        """Raise `Replan` if a layer chose a provider whose window calls for other messages."""
        if provider is self._provider:
            return
        other = RequestPlan(self._step, provider, self)
        window = other._history.window
        is_smaller = (window or math.inf) < (self._history.window or math.inf)
        # A layer may choose by `is_compaction`, so a larger window is tried only once.
        is_worth_trying = is_smaller or (window and window not in self._windows_tried)
        if is_worth_trying and other._messages != self._messages:
            raise Replan(other)
