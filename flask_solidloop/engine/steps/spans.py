"""What a step's span says, in the words of OpenTelemetry's GenAI conventions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_json

from flask_solidloop.content import text_of
from flask_solidloop.engine.runtime import tracing
from flask_solidloop.engine.steps.base import Step
from flask_solidloop.engine.steps.hook_step import HookStep
from flask_solidloop.engine.steps.tool.step import ToolStep
from flask_solidloop.engine.steps.turn.step import TurnStep
from flask_solidloop.errors import Pause, Postpone
from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call, ChatMessage, Finish, Reply
from flask_solidloop.llm.provider import Provider, address_of

Attributes = dict[str, Any]

_PROVIDERS_BY_DIALECT = {
    "openai_responses": "openai",
    "gemini": "gcp.gen_ai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
}
_PROVIDERS_BY_HOST = {
    "generativelanguage.googleapis.com": "gcp.gemini",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "openai.azure.com": "azure.ai.openai",
    "services.ai.azure.com": "azure.ai.inference",
    "api.anthropic.com": "anthropic",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.perplexity.ai": "perplexity",
    "api.x.ai": "x_ai",
}


@contextmanager
def traced(step: Step[Any, Any]) -> Iterator[None]:
    if isinstance(step, HookStep):
        name, operation = step.row.hook, None
    elif isinstance(step, ToolStep):
        name, operation = f"execute_tool {step.row.name}", "execute_tool"
    else:
        name = operation = "chat"
    with tracing.span(step.loop, name, operation, is_client=operation == "chat") as span:
        yield
        if span is None:
            return
        attributes: Attributes = {}
        if isinstance(step, TurnStep) and step.turn:
            span.update_name(f"chat {step.turn.provider.model}")
            attributes = _of_turn(step)
        elif isinstance(step, ToolStep):
            attributes = _of_call(step)
            if step.tool_run and step.tool_run.is_error:
                tracing.fail(span, "tool_error")
        span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        if step.error and not isinstance(step.error, Pause | Postpone):
            tracing.fail(span, type(step.error).__name__)


def _of_turn(step: TurnStep) -> Attributes:
    assert step.turn
    request, reply = step.turn.request, step.draft.reply
    attributes = of_provider(step.turn.provider, was_reached=step.draft.was_sent)
    attributes |= _of_reply(reply, step.turn.provider.stream) if reply else {}
    attributes["gen_ai.output.type"] = "json" if request.output_schema else None
    attributes["gen_ai.conversation.compacted"] = step.history.checkpoint and True
    if step.runtime.settings.trace_content:
        attributes["gen_ai.system_instructions"] = _json(_parts(request.system or ""))
        attributes["gen_ai.input.messages"] = _json([_message(each) for each in request.messages])
        if reply:
            parts = _parts(reply.content, reply.tool_calls)
            answer = {"role": "assistant", "parts": parts}
            attributes["gen_ai.output.messages"] = _json([answer])
    return attributes


def of_provider(provider: Provider, *, was_reached: bool) -> Attributes:
    dialect = provider.dialect.name
    attributes: Attributes = {
        "gen_ai.provider.name": _PROVIDERS_BY_DIALECT.get(dialect, dialect),
        "gen_ai.request.model": provider.model,
        "gen_ai.request.stream": provider.stream or None,
    }
    if was_reached:
        address = address_of(provider)
        attributes["server.address"] = host = address.hostname or ""
        attributes["server.port"] = address.port or (443 if address.scheme == "https" else 80)
        for ending, name in _PROVIDERS_BY_HOST.items():
            if host.endswith(ending):
                attributes["gen_ai.provider.name"] = name
    return attributes


def _of_reply(reply: Reply, was_streamed: bool) -> Attributes:
    usage = reply.usage
    return {
        "gen_ai.response.model": reply.model,
        "gen_ai.response.finish_reasons": [_finish(reply)],
        "gen_ai.response.time_to_first_chunk": reply.ttft if was_streamed else None,
        "gen_ai.usage.input_tokens": usage and usage.prompt,
        "gen_ai.usage.output_tokens": usage and usage.completion,
        "gen_ai.usage.cache_read.input_tokens": usage and usage.cached,
        "gen_ai.usage.cache_write.input_tokens": usage and usage.cache_write,
    }


def _of_call(step: ToolStep) -> Attributes:
    attributes: Attributes = {
        "gen_ai.tool.name": step.row.name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": step.row.call_id,
        "solidloop.tool.was_called": step.attempt.was_called,
    }
    if step.runtime.settings.trace_content and (run := step.tool_run):
        attributes["gen_ai.tool.call.arguments"] = _json(run.arguments)
        result = step.layers.result if step.layers else None
        attributes["gen_ai.tool.call.result"] = None if result is None else text_of(result)
    return attributes


def _finish(reply: Reply) -> str:
    if reply.finish is Finish.REFUSED:
        return "content_filter"
    return "tool_call" if reply.tool_calls else reply.finish.value


def _message(message: ChatMessage) -> Attributes:
    text = text_of(message.content)
    if call := message.answers:
        result = {"type": "tool_call_response", "id": call.id, "response": text}
        return {"role": "tool", "parts": [result]}
    return {"role": message.role, "parts": _parts(text, message.tool_calls)}


def _parts(text: str, calls: Sequence[Call] = ()) -> list[Attributes]:
    said: list[Attributes] = [{"type": "text", "content": text}] if text else []
    return said + [
        {"type": "tool_call", "id": c.id, "name": c.name, "arguments": parse_arguments(c.arguments)}
        for c in calls
    ]


def _json(value: object) -> str:
    return to_json(value, serialize_unknown=True).decode()
