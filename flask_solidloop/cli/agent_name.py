"""The AGENT argument of a command."""

import click

from flask_solidloop.agent import AnyAgent
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.errors import did_you_mean


def find_agent(runtime: Runtime, typed: str) -> type[AnyAgent]:
    """Find an agent by name, ignoring case unless two differ only by that."""
    agents = {name.lower(): agent for name, agent in runtime.agents.items()} | runtime.agents
    if agent := agents.get(typed) or agents.get(typed.strip().lower()):
        return agent
    raise click.UsageError(f"There is no agent {typed!r}. {did_you_mean(typed, runtime.agents)}")
