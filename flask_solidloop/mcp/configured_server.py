"""An entry of `Agent.mcps` as the engine uses it: its options, applied to its tools."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, TypedDict

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.limits import Limit
from flask_solidloop.mcp.base_toolset import BaseToolset
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.defaults import with_schema_defaults
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.offers import OfferedTool, offered
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.schemas import InvalidArguments, check_remote_arguments
from flask_solidloop.mcp.tool import (
    DEFAULT_TIMEOUT,
    ApprovalRule,
    IfInterrupted,
    Policy,
    Tool,
    arguments_with_defaults,
    checked_if_interrupted,
    checked_limits,
    checked_rule,
    checked_timeout,
    policy_of,
    validated_arguments,
)
from flask_solidloop.mcp.transport import Channel

logger = logging.getLogger("flask_solidloop")

ServerKind = Literal["in_process", "http", "stdio", "custom"]


class ServerOptions(TypedDict, total=False):
    prefix: str | None
    tools: Collection[str] | None
    required_tools: Collection[str]
    requires_approval: ApprovalRule | Collection[str]
    if_interrupted: IfInterrupted | None
    timeout: float | timedelta
    initialize_params: dict[str, Any] | None
    limits: Sequence[Limit]
    trusted: bool
    stateless: bool
    deferred: bool
    questions: bool | None


class ConfiguredServer:
    """Decides which of a server's tools a model gets, and how each is checked and run."""

    def __init__(
        self,
        name: str,
        kind: ServerKind,
        open_channel: Callable[[CallContext], Channel],
        options: ServerOptions,
        toolset: BaseToolset | None = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.open_channel = open_channel
        self.timeout = checked_timeout(options.get("timeout", 60), name)
        self.initialize_params = options.get("initialize_params")
        self._is_trusted = bool(options.get("trusted"))
        self.is_stateless = bool(options.get("stateless"))
        self.is_deferred = bool(options.get("deferred", toolset and toolset.deferred))
        questions = options.get("questions")
        self.questions = None if questions is None else bool(questions)
        self._toolset = toolset
        self._limits = checked_limits(options.get("limits", ()), name)
        self._timeout_given = "timeout" in options
        self._prefix = options.get("prefix") or ""
        allowed = options.get("tools")
        self._allowed = None if allowed is None else _names(allowed)
        self._required = _names(options.get("required_tools", ()))
        self._if_interrupted = checked_if_interrupted(options.get("if_interrupted"), name)
        rule = options.get("requires_approval", False)
        self._guarded = _names(rule) if isinstance(rule, Collection) else frozenset()
        self._rule = False if isinstance(rule, Collection) else checked_rule(rule, name)

    def offer(self, listed: Sequence[Json]) -> list[OfferedTool]:
        """Of the tools that the server listed, those that the model gets."""
        by_name = {tool["name"]: tool for tool in listed}
        # A guard on a name that is mistyped, or that the server has changed, would guard nothing.
        for option, names in (
            ("required_tools", self._required),
            ("requires_approval", self._guarded),
        ):
            for name in sorted(names - by_name.keys()):
                raise ConfigurationError(
                    f"The server {self.name!r} has no tool {name!r}, which its {option} names. "
                    f"{did_you_mean(name, by_name)}"
                )
        for name in sorted((self._allowed or frozenset()) - by_name.keys()):
            advice = did_you_mean(name, by_name)
            logger.warning("The server %r has no tool %r to allow. %s", self.name, name, advice)
        offers = (offered(tool, self._prefix, self.is_deferred) for tool in by_name.values())
        return list(filter(self.allows, offers))

    def allows(self, tool: OfferedTool) -> bool:
        name = tool.remote_name
        return self._allowed is None or name in self._allowed or name in self._required

    def policy(self, tool: OfferedTool, ctx: CallContext) -> Policy:
        if self._toolset is None:
            # The annotations are the server's own word, which counts only if the host says so.
            repeatable = self._is_trusted and tool.is_repeatable
            read_only = self._is_trusted and tool.is_read_only
            return Policy(
                self.timeout, False, self._if_interrupted, repeatable, read_only, self._limits
            )
        local = self.local_tool(tool, ctx)
        if local is None:
            return Policy(DEFAULT_TIMEOUT, False, self._if_interrupted, True)
        timeout = min(local.timeout, self.timeout) if self._timeout_given else local.timeout
        if_interrupted = local.if_interrupted or self._if_interrupted
        own = policy_of(local)
        limits = own.limits + self._limits
        return replace(own, timeout=timeout, if_interrupted=if_interrupted, limits=limits)

    def may_leave_state(self, tool: OfferedTool) -> bool:
        """Whether later calls may rely on something that this one leaves in its session."""
        is_read_only = self._is_trusted and tool.is_read_only
        return self._toolset is None and not self.is_stateless and not is_read_only

    def argument_errors(self, tool: OfferedTool, arguments: Any, ctx: CallContext) -> str | None:
        try:
            if local := self.local_tool(tool, ctx):
                validated_arguments(local, arguments)
            else:
                check_remote_arguments(tool.input_schema, tool.decoded(arguments))
        except InvalidArguments as error:
            return str(error)
        return None

    def with_defaults(self, tool: OfferedTool, arguments: Json, ctx: CallContext) -> Json:
        """Valid arguments, with today's defaults written out wherever JSON can carry them."""
        if local := self.local_tool(tool, ctx):
            return arguments_with_defaults(local, arguments)
        return with_schema_defaults(tool.decoded(arguments), tool.input_schema)

    def needs_approval(self, tool: OfferedTool, arguments: Json, ctx: CallContext) -> bool:
        """Whether the tool's own rule or the server's asks for it. Neither waives the other's."""
        local = self.local_tool(tool, ctx)
        own = local.requires_approval if local else False
        rules = [rule for rule in (tool.remote_name in self._guarded, self._rule, own) if rule]
        if not rules:
            return False
        try:
            validated = (
                validated_arguments(local, arguments)
                if local
                else self.with_defaults(tool, arguments, ctx)
            )
        except InvalidArguments:
            return True
        return any(awaited(rule(validated, ctx)) if callable(rule) else True for rule in rules)

    def local_tool(self, tool: OfferedTool, ctx: CallContext) -> Tool | None:
        return None if self._toolset is None else self._toolset.find_tool(tool.remote_name, ctx)


def _names(names: Collection[str]) -> frozenset[str]:
    return frozenset(names.replace(",", " ").split() if isinstance(names, str) else names)
