"""Reads an agent's settings, any of which may be a property, and checks them."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import isroutine
from typing import Any, Self
from uuid import UUID

from pydantic import BaseModel

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.runtime.tool_search import search_server
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.limits import Budget, Compaction, Limit, in_seconds
from flask_solidloop.llm.provider import Provider
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.servers import as_server


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= 0


def _is_list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(isinstance(v, kind) for v in value)


def _is_model(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseModel)


_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "provider": (lambda v: isinstance(v, Provider), "a Provider, made with a model's name"),
    "fallbacks": (_is_list_of(Provider), "a list of Providers"),
    "system_prompt": (lambda v: isinstance(v, str | None), "text, or None"),
    "mcps": (_is_list_of(object), "a list of toolsets and servers"),
    "sequential_tool_calls": (lambda v: isinstance(v, bool | None), "True, False or None"),
    "max_steps": (lambda v: v is None or (_is_number(v) and v), "a number above zero, or None"),
    "max_duration": (lambda v: _is_number(v) and v, "a number of seconds above zero"),
    "max_retries": (lambda v: _is_number(v) and isinstance(v, int), "a whole number"),
    "budget": (lambda v: isinstance(v, Budget | None), "a Budget, or None"),
    "reasoning_strategies": (
        lambda v: v is None or _is_list_of(str)(v),
        "a list of names, or None",
    ),
    "mcp_principal": (lambda v: not isroutine(v), "whoever the tools act for"),
    "output_type": (lambda v: v is None or _is_model(v), "a Pydantic model, or None"),
    "compaction": (lambda v: isinstance(v, Compaction | None), "a Compaction, or None"),
    "tenant": (lambda v: isinstance(v, str | int | UUID | None), "text, a number, a UUID or None"),
    "limits": (_is_list_of(Limit), "a list of Limits"),
    "max_outage": (_is_number, "a number of seconds"),
    "approval_timeout": (lambda v: v is None or (_is_number(v) and v), "seconds above 0, or None"),
    "priority": (lambda v: isinstance(v, int), "a whole number"),
}
SETTINGS = tuple(_RULES)
_LISTS = ("fallbacks", "limits", "mcps", "reasoning_strategies")


def setting(agent: AnyAgent, name: str) -> Any:
    return checked(type(agent), name, getattr(agent, name))


def checked(agent: type[AnyAgent], name: str, value: Any) -> Any:
    if name in _LISTS and isinstance(value, list | tuple):
        value = list(value)
    elif name in ("max_duration", "max_outage", "approval_timeout"):
        value = in_seconds(value)
    fits, wanted = _RULES[name]
    if not fits(value):
        given = repr(value) if isinstance(value, int | float | None) else type(value).__name__
        advice = " For a method, add @property." if hasattr(value, "__code__") else ""
        raise ConfigurationError(f"{agent.__name__}.{name} must be {wanted}, not {given}.{advice}")
    return value


def servers_of(agent: AnyAgent) -> dict[str, ConfiguredServer]:
    servers: dict[str, ConfiguredServer] = {}
    listed = list(map(as_server, setting(agent, "mcps")))
    if deferred := tuple(server.name for server in listed if server.is_deferred):
        listed.append(search_server(deferred))
    for server in listed:
        if servers.setdefault(server.name, server) is not server:
            raise ConfigurationError(
                f"{type(agent).__name__}.mcps has two entries named {server.name!r}. Rename one."
            )
    return servers


@dataclass(frozen=True, slots=True)
class TurnSettings:
    providers: list[Provider]
    """The agent's own, then its fallbacks."""
    max_steps: int | None
    max_duration: float
    max_retries: int
    sequential_tool_calls: bool | None
    reasoning_strategies: list[str] | None
    output_type: type[BaseModel] | None
    compaction: Compaction | None
    max_outage: float = 3600

    @classmethod
    def of(cls, agent: AnyAgent) -> Self:
        providers = [setting(agent, "provider"), *setting(agent, "fallbacks")]
        return cls(providers, *(setting(agent, name) for name in cls.__match_args__[1:]))

    @property
    def tries_each(self) -> int:
        return self.max_retries + 1

    def provider_after(self, failures: int) -> Provider:
        return self.providers[min(failures // self.tries_each, len(self.providers) - 1)]
