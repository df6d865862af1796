"""Lets a method such as `loop.send()` call the engine, which the models may not import.

`Verbs` lists those methods. The current app holds the engine's implementation of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, cast

from flask import current_app

from flask_solidloop.content import Content
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget
from flask_solidloop.mcp.client import Client
from flask_solidloop.update import Update

if TYPE_CHECKING:
    from flask_solidloop.store.models import Loop, McpSession, Message, ToolCall

When: TypeAlias = datetime | timedelta | None
Json: TypeAlias = dict[str, Any]
PlainControl: TypeAlias = Literal["pause", "stop", "freeze", "unfreeze", "delete"]


class McpVerbs(Protocol):
    """The host's own requests to one MCP session of a loop."""

    def call_tool(self, name: str, arguments: Json) -> Json: ...
    def refresh_tools(self) -> None: ...
    def client(self) -> AbstractContextManager[Client]: ...


class Verbs(Protocol):
    def start(
        self,
        agent: type[Any],
        content: Content,
        subject: object,
        title: str | None,
        state: Json | None,
        key: str | None,
        at: When,
        tenant: object,
        priority: int | None,
    ) -> Loop: ...
    def send(self, loop: Loop, content: Content, key: str | None, at: When) -> Message: ...
    def cancel(self, message: Message) -> bool: ...
    def control(self, loop: Loop, name: PlainControl) -> None: ...
    def resume(self, loop: Loop, budget: Budget | None) -> None: ...
    def fork(self, loop: Loop, message: Message) -> Loop: ...
    def rewind(self, loop: Loop, message: Message, force: bool) -> None: ...
    def update_state(self, loop: Loop, values: Json) -> None: ...

    def approve(self, call: ToolCall, by: object, arguments: Json | None) -> None: ...
    def reject(self, call: ToolCall, reason: str, by: object) -> None: ...
    def answer(self, call: ToolCall, value: object, by: object) -> None: ...
    def decline(self, call: ToolCall, by: object) -> None: ...
    def complete(self, call: ToolCall, result: object, by: object) -> None: ...
    def fail(self, call: ToolCall, reason: str, by: object) -> None: ...
    def retry(self, call: ToolCall, by: object) -> None: ...

    def output(self, loop: Loop, answer_id: int) -> Any: ...
    def wait(self, loop: Loop, timeout: float | None) -> None: ...
    def stream(self, loop: Loop, include: tuple[str, ...]) -> Iterator[Update]: ...

    def mcp(self, session: McpSession, by: object) -> McpVerbs: ...


def extension_state() -> Any:
    if "solidloop" not in current_app.extensions:
        raise ConfigurationError(
            "This app has no Flask-SolidLoop. Call SolidLoop(app), or solidloop.init_app(app)."
        )
    return current_app.extensions["solidloop"]


def verbs() -> Verbs:
    return cast(Verbs, extension_state().verbs)
