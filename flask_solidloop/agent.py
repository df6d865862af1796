"""The `Agent` base class, and what the engine asks of an agent."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import Any, ClassVar, Generic, cast
from uuid import UUID

from flask import Blueprint, Request
from pydantic import BaseModel
from typing_extensions import TypeVar

from flask_solidloop.content import Content
from flask_solidloop.delegation import Delegate, toolset_for
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget, Compaction, Limit
from flask_solidloop.llm.provider import Provider
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.servers import McpServer
from flask_solidloop.middleware.stack import Stack
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.overridable import overridable
from flask_solidloop.schedule import Schedule
from flask_solidloop.store import subjects
from flask_solidloop.store.models import Loop, McpSession, Message, ToolCall
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.verb_protocol import When, extension_state, verbs

Subject = TypeVar("Subject", default=Any)
Output = TypeVar("Output", default=str)


class Agent(Generic[Subject, Output]):
    """The base class of an agent: a model, a prompt, tools, limits and hooks.

    Register a subclass with `@solidloop.agent`, and run it with `start`. Each setting is a class
    attribute, or a property that may read `self.loop` and `self.subject`. Workers make a new
    instance for each step. `Agent[Customer, Report]` types the subject and the output.
    """

    name: ClassVar[str]
    """What loops store to find the agent again. Set it before you rename the class."""

    _schedules: ClassVar[dict[str, Schedule]] = {}

    mcp_principal: Any = property(lambda self: self._inherited_principal())
    """What tools see as `ctx.principal`: by default the subject, or in a child its parent's."""

    @overridable
    def provider(self) -> Provider | None:
        """The model to use. Every agent must set one."""
        return None

    @overridable
    def fallbacks(self) -> Sequence[Provider]:
        """Providers to try, in order, when the first stays unavailable."""
        return ()

    @overridable
    def system_prompt(self) -> str | None:
        """Instructions for the model, read when the loop starts, reopens, resumes or compacts."""
        return None

    @overridable
    def mcps(self) -> Sequence[BaseToolset | McpServer]:
        """Where its tools come from: `Toolset`, `HttpServer`, `StdioServer` or `McpServer`."""
        return ()

    @overridable
    def sequential_tool_calls(self) -> bool | None:
        """Whether a turn's calls run one at a time. By default only local tools that write do."""
        return None

    @overridable
    def max_steps(self) -> int | None:
        """Model turns since the last user message or resume, then it pauses. `None` is no limit."""
        return 100

    @overridable
    def max_duration(self) -> float | timedelta:
        """Seconds that one model turn may take, then the loop fails."""
        return 7200

    @overridable
    def max_retries(self) -> int:
        """How often one turn is retried on each provider, after transient errors."""
        return 5

    @overridable
    def budget(self) -> Budget | None:
        """What the loop and its children may spend before it pauses."""
        return None

    @overridable
    def reasoning_strategies(self) -> Sequence[str] | None:
        """How the model's earlier reasoning is sent back to it. `None` leaves it to the dialect."""
        return None

    @overridable
    def output_type(self) -> type[BaseModel] | None:
        """A Pydantic model that the final answer must fit. `loop.output` is then an instance."""
        return None

    @overridable
    def compaction(self) -> Compaction | None:
        """When a long history is summarised. `None` turns that off."""
        return Compaction()

    @overridable
    def tenant(self) -> str | int | UUID | None:
        """Whom a loop works for, read at its start and stored as text. Tenants take turns."""
        return None

    @overridable
    def priority(self) -> int:
        """Loops of a higher priority run first. It is read when a loop starts."""
        return 0

    @overridable
    def limits(self) -> Sequence[Limit]:
        """Caps on the model requests of its loops and their children, shared with other loops."""
        return ()

    @overridable
    def max_outage(self) -> float | timedelta:
        """Seconds that a turn waits for a provider that is down, then the loop fails."""
        return 3600

    @overridable
    def approval_timeout(self) -> float | timedelta | None:
        """Seconds after which an approval that nobody has decided is rejected."""
        return None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._schedules = {}
        if "name" not in vars(cls):
            cls.name = cls.__name__

    @classmethod
    def start(
        cls,
        content: Content,
        *,
        subject: Subject | None = None,
        title: str | None = None,
        state: dict[str, Any] | None = None,
        key: str | None = None,
        at: When = None,
        tenant: str | int | UUID | None = None,
        priority: int | None = None,
    ) -> Loop[Output]:
        """Create a loop of this agent in `db.session`. A worker runs it once you commit.

        Args:
            content: Text, or a list of text, `Image` and `Document` parts.
            subject: The row of yours that the loop is about, such as a user, or text for a visitor.
            title: A name for the loop in the admin.
            state: Your own JSON, to read later as `loop.state`.
            key: The same agent, subject and key return the first loop, and start no other.
            at: When to begin: a `timedelta`, or a `datetime` with a time zone.
            tenant: In place of the agent's `tenant`.
            priority: In place of the agent's `priority`.
        """
        return verbs().start(cls, content, subject, title, state, key, at, tenant, priority)

    @classmethod
    def as_tool(
        cls,
        description: str,
        *,
        name: str | None = None,
        input_type: type[BaseModel] | None = None,
        attachments: bool = False,
        hand_over: bool = False,
    ) -> BaseToolset:
        """Make a toolset whose one tool runs this agent as a child loop and returns its output.

        Args:
            description: Tells the calling model what this agent is for.
            name: The tool's name. By default the agent's, in snake case.
            input_type: A Pydantic model of the arguments. By default they are one `task` text.
            attachments: Give the child the conversation's images and documents with its task.
            hand_over: Start no child, and give this agent the calling loop with its history.
        """
        name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.name).lower()
        return toolset_for(Delegate(cls, hand_over, attachments), name, description, input_type)

    @classmethod
    def blueprint(
        cls,
        *,
        auth: Callable[[str | None, Request], Any],
        include: Iterable[str] = ("text", "progress"),
        approvals: Iterable[str] = (),
        uploads: bool = False,
        allowed_origins: Iterable[str] = (),
        before_send: Callable[[Subject, Content], object] | None = None,
    ) -> Blueprint:
        """Make a blueprint that serves customers' chats with this agent, in the AI SDK's protocol.

        Args:
            auth: A function of `(token, request)` that returns the customer, as a row or as text,
                or `None` to refuse. That is the subject of their chats.
            include: What they see, as in `stream_response`.
            approvals: The names of the tools whose calls they approve themselves.
            uploads: Take images and documents.
            allowed_origins: The web origins, besides the app's own, whose pages may use it.
            before_send: A function of `(subject, content)` that may `abort()` a message.
        """
        # Here, since the web layer is built on this module.
        from flask_solidloop.web.chat.blueprint import chat_blueprint
        from flask_solidloop.web.chat.options import ChatOptions

        settings = auth, include, approvals, uploads, allowed_origins, before_send
        return chat_blueprint(ChatOptions.checked(cls, *settings))

    @classmethod
    def schedule(
        cls, cron: str, content: Content, *, tz: str = "UTC", name: str | None = None
    ) -> None:
        """Have the workers start a loop of this agent at each tick. Call it as the app loads.

        Args:
            cron: The minute, hour, day, month and weekday, as in "0 3 * * *".
            content: The first message of each loop.
            tz: The time zone of the expression, such as "Europe/Oslo".
            name: Its name in the admin, and the title of its loops. By default the expression.
        """
        cron = " ".join(str(cron).split())
        new = Schedule(name or cron, cron, tz, content)
        if cls._schedules.setdefault(new.name, new) != new:
            raise ConfigurationError(
                f"{cls.name} has a schedule named {new.name!r} already. Give this one a name=."
            )

    @cached_property
    def loop(self) -> Loop[Output]:
        """The loop that this instance is working on."""
        return cast("Loop[Output]", extension_state().db.session.get_one(Loop, self._row.id))

    @cached_property
    def subject(self) -> Subject:
        """The row that the loop was started on, or `None`."""
        row = self._row
        if isinstance(row, Loop):
            return cast(Subject, row.subject)
        table, key = row.subject_type, row.subject_id
        if not (table and key) or row.subject_gone:
            return cast(Subject, None)
        return cast(Subject, subjects.load(extension_state().db.session, table, key))

    def context(self) -> AbstractContextManager[object]:
        """Entered around the prompt, each tool, each check and `on_output`, as for a locale."""
        return nullcontext()

    def check_input(self, message: Message) -> None:
        """Called with each user `message` before the model reads it. It may raise `Refuse`."""

    def check_output(self, output: Output) -> None:
        """Called with each answer's `output`. It may raise `Revise`, `Refuse` or `Hold`."""

    def on_output(self, output: Output) -> None:
        """Called with each answer's `output`, in the transaction that makes it final, so once."""

    def on_message(self, message: Message) -> None:
        """Called when `message` enters the history, in the same transaction, so once."""

    def on_status(self, previous: LoopStatus) -> None:
        """Called when `self.loop.status` changes from `previous`, in the same transaction."""

    def on_approval_needed(self, tool_call: ToolCall) -> None:
        """Called when `tool_call` needs a person. It runs after the commit, at least once."""

    def on_question(self, tool_call: ToolCall) -> None:
        """Called when `tool_call` has asked the user. It runs after the commit, at least once."""

    def on_finished(self) -> None:
        """Called after the loop has completed, failed or stopped, at least once."""

    def on_mcp_session(self, session: McpSession) -> None:
        """Called with each connected server's `session`, before the system prompt is read."""

    def configure_llm_middlewares(self, stack: Stack[Turn]) -> None:
        """Change `stack`, this turn's copy of `solidloop.llm_middlewares`."""

    def configure_tool_middlewares(self, stack: Stack[ToolRun]) -> None:
        """Change `stack`, this call's copy of `solidloop.tool_middlewares`."""

    def _inherited_principal(self) -> Any:
        is_root = isinstance(self._row, LoopRow) and not self._row.ancestors  # It spares a query.
        if is_root or self.loop.parent is None:
            return self.subject
        return extension_state().agent_of(self.loop.parent).mcp_principal

    @cached_property
    def _row(self) -> LoopRow | Loop:
        raise NoLoop(f"This {self.name} has no loop. Workers make instances: call start() instead.")


AnyAgent = Agent[Any, Any]


def agent_for(agent_class: type[AnyAgent], loop: LoopRow | Loop) -> AnyAgent:
    """Make the instance whose `loop` and `subject` are those of this row."""
    try:
        agent = agent_class()
    except TypeError as error:
        raise ConfigurationError(
            f"{agent_class.__name__}() failed ({error}). An agent takes no arguments: pass data as "
            "start(subject=..., state=...)."
        ) from error
    agent._row = loop
    return agent


def overrides(agent_class: type[AnyAgent], name: str) -> bool:
    """Whether the host's class has its own version of this hook or setting."""
    return getattr(agent_class, name) is not getattr(Agent, name)


def schedules_of(agent_class: type[AnyAgent]) -> list[Schedule]:
    return list(agent_class._schedules.values())


def subject_is_deleted(agent: AnyAgent) -> bool:
    return agent._row.subject_id is not None and agent.subject is None


class NoLoop(ConfigurationError):
    """An agent that was made outside a step was asked for its `loop` or its `subject`."""
