"""`SolidLoop`, which wires an app to the engine."""

from collections.abc import Callable, Iterable
from datetime import date
from inspect import isclass
from typing import TypeVar
from uuid import UUID

from flask import Blueprint, Flask, Response
from flask_sqlalchemy import SQLAlchemy

from flask_solidloop.admin import AccessGuard, AdminAuth, mount
from flask_solidloop.agent import Agent, AnyAgent
from flask_solidloop.cli import commands
from flask_solidloop.config import Settings
from flask_solidloop.engine.api import erase, subject_keys, usage
from flask_solidloop.engine.api.agent_checks import check_class
from flask_solidloop.engine.api.verbs import EngineVerbs
from flask_solidloop.engine.maintenance import reaper, retention
from flask_solidloop.engine.runtime import Runtime, current_runtime, logs, metrics
from flask_solidloop.engine.steps.tool import layers as tool_layers
from flask_solidloop.engine.steps.turn import layers as turn_layers
from flask_solidloop.engine.streaming.viewer import topics
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.jobs.encoding import enqueue
from flask_solidloop.mcp.oauth.options import require_extra
from flask_solidloop.store import host_session
from flask_solidloop.store.autogenerate import hide_from_autogenerate
from flask_solidloop.store.models import Loop
from flask_solidloop.store.models.base import id_of
from flask_solidloop.store.queries.charges import UsageRow
from flask_solidloop.web import sse
from flask_solidloop.web.chat.widget import solidloop_chat

AgentClass = TypeVar("AgentClass", bound=type[AnyAgent])
Auth = TypeVar("Auth", bound=AdminAuth)


class SolidLoop:
    """The Flask extension. It holds the agents, the middleware and the admin's access rule.

    Pass `app`, or call `init_app` later. One instance can serve several apps, each with its own
    settings and loops.
    """

    def __init__(self, app: Flask | None = None) -> None:
        self.llm_middlewares = turn_layers.default_stack()
        self.tool_middlewares = tool_layers.default_stack()
        self._agents: dict[str, type[AnyAgent]] = {}
        self._guard = AccessGuard()
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        """Read the settings of `app`, and add the commands and the admin to it.

        Set Flask-SQLAlchemy up first. No database connection is made.
        """
        if "solidloop" in app.extensions:
            raise ConfigurationError("This app has a SolidLoop already. Import and use that one.")
        runtime = Runtime(
            app,
            _database_of(app),
            Settings.from_config(app.config),
            self._agents,
            self.llm_middlewares,
            self.tool_middlewares,
            enqueue,
        )
        runtime.verbs = EngineVerbs(runtime)
        app.extensions["solidloop"] = runtime
        host_session.watch(runtime.db.session, subject_keys.before_flush)
        metrics.observe(runtime)
        app.cli.add_command(commands)
        app.add_template_global(solidloop_chat)
        app.logger.addFilter(logs.add_loop_id)
        if runtime.settings.admin_prefix:
            mount(app, runtime.settings.admin_prefix, self._guard)
        hide_from_autogenerate()

    def agent(self, agent: AgentClass) -> AgentClass:
        """Register `agent`, as a class decorator. Loops find their class again by its `name`."""
        if not isclass(agent) or not issubclass(agent, Agent):
            raise ConfigurationError(
                f"@solidloop.agent goes above a subclass of Agent, not {agent!r}."
            )
        if not isinstance(agent.name, str) or not agent.name.strip():
            raise ConfigurationError(f"{agent.__name__}.name must be plain text, not a property.")
        earlier = self._agents.get(agent.name, agent)
        # An app factory that defines its agents runs their class statements again.
        if (earlier.__module__, earlier.__qualname__) != (agent.__module__, agent.__qualname__):
            raise ConfigurationError(
                f"Two agents are named {agent.name!r}, in {earlier.__module__} and in "
                f"{agent.__module__}. Give one of them another `name`."
            )
        check_class(agent)
        self._agents[agent.name] = agent
        return agent

    def admin_auth(self, auth: Auth) -> Auth:
        """Set who may use the admin, as a decorator.

        Args:
            auth: A function of the request. It returns an `Operator`, a row or a name for one with
                all rights, a response such as a redirect, or something false to refuse.
        """
        self._guard.guard_with(auth)
        return auth

    def stream_response(
        self, loop: Loop, *, include: Iterable[str] = ("text", "status")
    ) -> Response:
        """Return a loop's live updates as a response of server-sent events.

        Args:
            loop: The loop to follow. Check first that the visitor may see it.
            include: Any of "text", "answers", "reasoning", "user", "tools", "questions",
                "progress" and "status".
        """
        return sse.respond(current_runtime(), id_of(loop), topics(include))

    def oauth_blueprint(
        self,
        *,
        principal: Callable[[], object],
        client_name: str | None = None,
        metadata_document: bool = True,
    ) -> Blueprint:
        """Make the blueprint through which people connect their accounts at MCP servers.

        Args:
            principal: Returns who is signed in, a response such as a redirect, or `None`.
            client_name: What a consent screen calls your app. By default its host.
            metadata_document: Let authorization servers fetch the app's description from it. Pass
                `False` if they cannot reach the app, which then registers with each.
        """
        require_extra()
        from flask_solidloop.web.oauth_blueprint import oauth_blueprint

        return oauth_blueprint(principal, client_name, metadata_document)

    def disconnect(self, principal: object, name: str) -> bool:
        """Delete and revoke the tokens of `principal` for the server `name`. You commit.

        Returns whether there were any.
        """
        require_extra()
        from flask_solidloop.engine.oauth.grants import disconnect

        return disconnect(current_runtime(), principal, name)

    def usage(
        self,
        *,
        since: date | None = None,
        until: date | None = None,
        tenant: str | int | UUID | None = None,
        by: str | Iterable[str] = ("tenant",),
    ) -> list[UsageRow]:
        """Sum the requests, tokens and cost of model turns, those of deleted loops too.

        Args:
            since: From then on: a datetime with a time zone, or a date for its start in UTC.
            until: Up to then, which is left out.
            tenant: Only this tenant's.
            by: Any of "tenant", "agent", "model" and "day". Rows are grouped and sorted by them.
        """
        return usage.usage(current_runtime(), since, until, tenant, by)

    def reap(self) -> list[str]:
        """Requeue the work of dead workers, and lost jobs. Return a line for each repair."""
        return [str(repair) for repair in reaper.reap(current_runtime())]

    def prune(self, *, dry_run: bool = False) -> retention.Pruned:
        """Delete what is older than the retention settings allow, in transactions of its own.

        With `dry_run`, only count it.
        """
        return (retention.count if dry_run else retention.prune)(current_runtime())

    def erase(self, subject: object, *, names: Iterable[str] = ()) -> None:
        """Delete all that is stored about a row, and about the rows deleted with it. You commit.

        Args:
            subject: The row, such as a user who closes their account.
            names: Texts that the person was given as in `by=`. They become "[erased]".
        """
        erase.erase(current_runtime(), subject, names)


def _database_of(app: Flask) -> SQLAlchemy:
    db: SQLAlchemy | None = app.extensions.get("sqlalchemy")
    if db is None:
        raise ConfigurationError(
            "Flask-SolidLoop needs Flask-SQLAlchemy. Call SQLAlchemy(app) or db.init_app first."
        )
    with app.app_context():
        engine = db.engines.get(None)
    found = f"{engine.dialect.name}+{engine.dialect.driver}" if engine else "no default database"
    if found != "postgresql+psycopg":
        raise ConfigurationError(
            f"Flask-SolidLoop needs PostgreSQL on psycopg 3, and the app has {found}. "
            "Set SQLALCHEMY_DATABASE_URI to postgresql+psycopg://user:password@host/name."
        )
    return db
