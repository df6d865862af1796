"""What a finished step adds to the metrics of OpenTelemetry's GenAI conventions."""

from typing import Any

from flask_solidloop.engine.runtime import metrics
from flask_solidloop.engine.runtime.metrics import Instruments
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.spans import Attributes, of_provider
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.errors import Pause, Postpone
from flask_solidloop.llm.chat import Usage
from flask_solidloop.llm.exchange import Exchange
from flask_solidloop.llm.provider import Provider


def measure(step: Step[Any, Any]) -> None:
    if not (instruments := metrics.active()):
        return
    labels: Attributes = {"gen_ai.agent.name": step.loop.agent}
    if isinstance(step, TurnStep):
        for provider, exchange in step.draft.requests:
            _measure_request(instruments, provider, exchange, labels)
    elif isinstance(step, ToolStep) and step.attempt.was_called:
        labels |= {"gen_ai.tool.name": step.row.name, "gen_ai.tool.type": "function"}
        if step.error and not isinstance(step.error, Pause | Postpone):
            labels["error.type"] = type(step.error).__name__
        elif step.tool_run and step.tool_run.is_error:
            labels["error.type"] = "tool_error"
        instruments.tool_duration.record(step.elapsed, labels)


def _measure_request(
    instruments: Instruments, provider: Provider, exchange: Exchange, labels: Attributes
) -> None:
    if exchange.record is None or exchange.record.duration is None:
        return
    reply = exchange.reply
    labels = labels | of_provider(provider, was_reached=True) | {"gen_ai.operation.name": "chat"}
    del labels["gen_ai.request.stream"]
    if reply and reply.model:
        labels["gen_ai.response.model"] = reply.model
    failure = {"error.type": exchange.error_type} if exchange.error_type else {}
    instruments.request_duration.record(exchange.record.duration, labels | failure)
    if reply and reply.ttft is not None and provider.stream:
        instruments.time_to_first_chunk.record(reply.ttft, labels)
    if reply and reply.usage:
        _count_tokens(instruments, reply.usage, labels)


def _count_tokens(instruments: Instruments, usage: Usage, labels: Attributes) -> None:
    counts = {
        "input": usage.prompt,
        "output": usage.completion,
        "cache_read.input": usage.cached,
        "cache_write.input": usage.cache_write,
    }
    for kind, counter in instruments.token_totals.items():
        if counts[kind]:
            counter.add(counts[kind], labels | {"gen_ai.token.modality": "unknown"})
    for kind, histogram in instruments.tokens_per_request.items():
        histogram.record(counts[kind], labels)
