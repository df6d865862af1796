"""What the app has set up: the admin's guard, and its agents. No model or server is contacted."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from flask_solidloop.admin.access import GUARD_KEY
from flask_solidloop.agent import AnyAgent, NoLoop
from flask_solidloop.cli.checks.finding import (
    Finding,
    counted,
    fault,
    ok,
    timed_connection,
    warning,
)
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.agent_settings import SETTINGS, servers_of, setting
from flask_solidloop.engine.steps.turn.admission import require_price
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.queries import health

_SETTINGS = [name for name in SETTINGS if name != "mcp_principal"]


def admin(runtime: Runtime) -> Iterator[Finding]:
    if not (prefix := runtime.settings.admin_prefix):
        yield ok("It is off.")
    elif runtime.app.extensions[GUARD_KEY].auth:
        yield ok(f"It is at {prefix}, behind your admin_auth.")
    else:
        show_http_error = "all but this machine, in debug mode" if runtime.app.debug else "everyone"
        yield warning(
            f"It is at {prefix}, and refuses {show_http_error}.",
            "Add a function with @solidloop.admin_auth, or set SOLIDLOOP_ADMIN_PREFIX to None.",
        )


def agents(runtime: Runtime) -> Iterator[Finding]:
    if not runtime.agents:
        yield warning(
            "None is registered.",
            "Import the module that has your @solidloop.agent classes when the app is made.",
        )
    for name, agent in runtime.agents.items():
        try:
            yield ok(f"{name}: {_examine(agent())}")
        except ConfigurationError as error:
            yield fault(f"{name} cannot run.", str(error))
        except Exception as error:
            yield fault(f"{name} cannot run.", f"Fix its settings, which raised {error!r}.")


def loops(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection:
        orphans = health.live_loops_of_others(connection, list(runtime.agents))
    if not orphans:
        yield ok("This app has the agent of every live loop.")
    # Only a warning, since the workers of a newer release may know it.
    for name, count in orphans:
        yield warning(
            f"This app has no agent {name!r}, which has {counted(count, 'live loop')}.",
            f"Register it, or if its class was renamed, give that name = {name!r}.",
        )


def _examine(agent: AnyAgent) -> str:
    """Raises what a loop would meet, and otherwise describes the agent."""
    values: dict[str, Any] = {}
    for name in _SETTINGS:
        with suppress(NoLoop):
            values[name] = setting(agent, name)
    if "mcps" in values:
        servers_of(agent)
    own = [values["provider"]] if "provider" in values else []
    providers, budget = [*own, *values.get("fallbacks", ())], values.get("budget")
    for provider in providers:
        provider.check()
        if budget:
            require_price(budget, provider)
    said = [", then ".join(provider.model for provider in providers) + "."] if own else []
    if unread := [name for name in _SETTINGS if name not in values]:
        said.append(f"Not checked, for want of a loop: {', '.join(unread)}.")
    return " ".join(said)
