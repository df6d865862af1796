"""The arguments of `Agent.blueprint`, checked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from flask_solidloop.agent import AnyAgent
from flask_solidloop.content import Content
from flask_solidloop.engine.streaming.viewer import topics
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.signature import accepts
from flask_solidloop.web.auth import Auth, checked_auth, checked_origins

BeforeSend = Callable[[Any, Content], object]


@dataclass(frozen=True, slots=True)
class ChatOptions:
    agent: type[AnyAgent]
    auth: Auth
    include: frozenset[str]
    approvals: tuple[str, ...]
    uploads: bool
    allowed_origins: frozenset[str]
    before_send: BeforeSend | None

    @property
    def shows_hosts_messages(self) -> bool:
        return "user" in self.include

    @classmethod
    def checked(
        cls,
        agent: type[AnyAgent],
        auth: Auth,
        include: Iterable[str],
        approvals: Iterable[str],
        uploads: bool,
        allowed_origins: Iterable[str],
        before_send: BeforeSend | None,
    ) -> Self:
        names = tuple([approvals] if isinstance(approvals, str) else approvals)
        if not all(isinstance(name, str) for name in names):
            raise ConfigurationError('approvals= takes the names of tools, as in ["cancel_order"].')
        if before_send is not None and not accepts(before_send, "subject", "content"):
            raise ConfigurationError("before_send must be a function of (subject, content).")
        shown, origins = topics(include), checked_origins(allowed_origins)
        return cls(agent, checked_auth(auth), shown, names, bool(uploads), origins, before_send)
