"""What users subclass."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar, Generic, NoReturn, cast

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import to_json
from typing_extensions import TypeVar

from flask_solidloop.content import Content
from flask_solidloop.errors import ConfigurationError, ToolError
from flask_solidloop.limits import Compaction
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.middleware.stack import Stack
from flask_solidloop.middleware.tool_run import ToolRun
from flask_solidloop.middleware.turn import Turn
from flask_solidloop.store import subjects
from flask_solidloop.store.models import Loop, McpSession, Message, ToolCall
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import LoopStatus
from flask_solidloop.store.verb_protocol import When, extension_state, verbs

Subject = TypeVar("Subject", default=Any)
Output = TypeVar("Output", default=str)


class Agent(Generic[Subject, Output]):
    """Subclass it and register it with `@solidloop.agent`. An instance lasts for one step.

    Each setting is a class attribute, or a property that may read `self.loop` and `self.subject`.
    """

    name: ClassVar[str]
    """What loops store to find the agent again. Set it before you rename the class."""

    # Type checkers take no other annotation that both an attribute and a property may override.
    # The values are checked when they are read.
    provider: Any = None
    """A `Provider`."""
    fallbacks: Any = ()
    """Providers to try, in order, when the first stays unavailable."""
    system_prompt: Any = None
    mcps: Any = ()
    """`Toolset`, `HttpServer`, `StdioServer` and `McpServer` entries."""
    sequential_tool_calls: Any = None
    """By default, local tools that are not `read_only` run one at a time. Or all do, or none."""
    max_steps: Any = 100
    """Model turns since the last user message or resume, then it pauses. `None` is no limit."""
    max_duration: Any = 7200
    """Seconds that one model turn may take, then it fails."""
    max_retries: Any = 5
    """Of one turn on one provider, after transient faults."""
    budget: Any = None
    """A `Budget`."""
    reasoning_strategies: Any = None
    mcp_principal: Any = property(lambda self: self._inherited_principal())
    """What tools see as `ctx.principal`: by default the subject, or in a child its parent's."""
    output_type: Any = None
    """A Pydantic model that the final answer must fit."""
    compaction: Any = Compaction()
    """A `Compaction`, or `None` to turn it off."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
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
    ) -> Loop[Output]:
        """A new loop, in the caller's transaction. The same subject and `key` return the first."""
        return verbs().start(cls, content, subject, title, state, key, at)

    @classmethod
    def as_tool(
        cls,
        description: str,
        *,
        name: str | None = None,
        input_type: type[BaseModel] | None = None,
    ) -> BaseToolset:
        """A toolset whose one tool runs a child loop on the same subject, and gives its output."""
        name = name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.name).lower()
        toolset = BaseToolset(name)
        model = input_type or create_model("Task", task=(str, ...))

        def delegate(**arguments: Any) -> NoReturn:
            try:
                given: Any = model.model_validate_json(to_json(arguments))
            except ValidationError as error:
                raise ToolError(
                    f"The arguments do not fit:\n{describe_validation_error(error)}"
                ) from None
            task = given.model_dump_json(by_alias=True) if input_type else given.task
            if not task.strip():
                raise ToolError("The task is empty. Say what is to be done.")
            raise Delegation(cls, task)

        schema = model.model_json_schema()
        toolset.tool(
            delegate,
            name=name,
            description=description,
            input_schema=schema,
            needs_loop=True,
            if_interrupted="retry",  # Its only effect is the child, which starts in its commit.
        )
        return toolset

    @cached_property
    def loop(self) -> Loop[Output]:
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

    def on_message(self, message: Message) -> None:
        """A message has entered the history. What this writes commits with it, so once."""

    def on_status(self, previous: LoopStatus) -> None:
        """`self.loop.status` has changed. What this writes commits with it, so once."""

    def on_approval_needed(self, tool_call: ToolCall) -> None:
        """A call needs a person. It runs after the commit, at least once: send an e-mail here."""

    def on_finished(self) -> None:
        """The loop has completed, failed or stopped. It runs after the commit, at least once."""

    def on_mcp_session(self, session: McpSession) -> None:
        """A server is connected, and the model has not seen it yet."""

    def configure_llm_middlewares(self, stack: Stack[Turn]) -> None:
        """Changes this step's copy of the app's stack."""

    def configure_tool_middlewares(self, stack: Stack[ToolRun]) -> None:
        """Changes this step's copy of the app's stack."""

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


def subject_is_deleted(agent: AnyAgent) -> bool:
    return agent._row.subject_id is not None and agent.subject is None


class NoLoop(ConfigurationError):
    """An agent that was made outside a step was asked for its `loop` or its `subject`."""


class Delegation(BaseException):
    """Parks a call on a child loop, which the call's commit starts."""

    def __init__(self, agent: type[Agent[Any, Any]], task: str) -> None:
        self.agent = agent
        self.task = task


def describe_validation_error(error: ValidationError) -> str:
    """A line for each place where what a model wrote does not fit its type."""
    lines = (f"- {'.'.join(map(str, e['loc'])) or 'all of it'}: {e['msg']}" for e in error.errors())
    return "\n".join(islice(lines, 20))
