"""Turns a model's `use_tool` into the call that it stands for, and back for later requests."""

from dataclasses import replace

from flask_solidloop.llm.arguments import tidy_arguments
from flask_solidloop.llm.chat import Call, ChatMessage, Reply
from flask_solidloop.mcp import deferred
from flask_solidloop.store.queries.sessions import SessionRow


def unwrap_calls(reply: Reply, sessions: list[SessionRow]) -> None:
    if any(call.name == deferred.USE for call in reply.tool_calls):
        names = _names(sessions)
        reply.tool_calls = [_unwrapped(call, names) for call in reply.tool_calls]


def with_calls_wrapped(
    messages: list[ChatMessage], sessions: list[SessionRow]
) -> list[ChatMessage]:
    """A history in which the model calls only the tools that its request lists."""
    if not (names := _names(sessions)):
        return messages

    def wrap(call: Call) -> Call:
        if call.name not in names:
            return call
        return Call(call.id, deferred.USE, deferred.wrapped(call.name, call.arguments))

    return [
        replace(m, tool_calls=tuple(map(wrap, m.tool_calls)), answers=m.answers and wrap(m.answers))
        if m.tool_calls or m.answers
        else m
        for m in messages
    ]


def _unwrapped(call: Call, names: frozenset[str]) -> Call:
    name, arguments = deferred.unwrapped(call.name, call.arguments, names)
    return (
        call if name == call.name else Call(call.id, name, tidy_arguments(arguments, cut_off=False))
    )


def _names(sessions: list[SessionRow]) -> frozenset[str]:
    return frozenset(tool.name for row in sessions for tool in row.tools if tool.is_deferred)
