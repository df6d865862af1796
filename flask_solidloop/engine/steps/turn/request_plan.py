"""What a turn will send, a history or a request for a summary, sized for one provider's window."""

import math
from copy import copy, deepcopy

from flask_solidloop.content import attachments_of
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.steps.turn import compaction, output, windows
from flask_solidloop.engine.steps.turn.decide import Attempt
from flask_solidloop.engine.steps.turn.prompt_history import PromptHistory, tokens_of
from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.provider import Provider


class RequestPlan:
    def __init__(self, history: LoopHistory, attempt: Attempt, provider: Provider) -> None:
        self.provider, self._settings = provider, attempt.settings
        learned = windows.learned(attempt.quirks, provider)
        self._prompt = prompt = PromptHistory(history, provider.window, learned)
        self.window = prompt.window or math.inf
        rule = attempt.settings.compaction if attempt.may_compact else None
        head = compaction.head_of(prompt, rule, learned)
        self.cut = head[-1].position + 1 if head else None
        self.summarises_files = any(attachments_of(entry.message.content) for entry in head)
        self.messages = [compaction.transcript_of(prompt, head)] if head else prompt.messages()
        self.estimate = tokens_of(self.messages[0]) if head else prompt.estimate

    def fill(self, request: ModelRequest) -> None:
        request.messages = list(self.messages)
        if self.cut is not None:
            request.system = compaction.INSTRUCTIONS
            return
        request.system, request.tools = self._prompt.system, self._prompt.tools
        request.reasoning_strategies = self._settings.reasoning_strategies
        if self._settings.output_type:
            request.output_schema = output.schema(self._settings.output_type)


def detach_from_cache(request: ModelRequest) -> None:
    """Copy the parts that the request shares with the history cache, so a layer may change them."""
    request.tools, request.output_schema = deepcopy((request.tools, request.output_schema))
    request.messages = [copy(message) for message in request.messages]
    for message in request.messages:
        message.content, message.native = copy(message.content), deepcopy(message.native)
