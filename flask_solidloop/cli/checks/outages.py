"""Checks that no provider is down for the fleet. It reads what workers found, and asks no model."""

from collections.abc import Iterator
from datetime import UTC

from sqlalchemy.orm import Session

from flask_solidloop.cli.checks.finding import Finding, counted, ok, timed_connection, warning
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.throttling import reports
from flask_solidloop.store.queries import health


def outages(runtime: Runtime) -> Iterator[Finding]:
    with timed_connection(runtime) as connection, Session(connection) as session:
        closed = reports.closed_providers(session)
        silent = [each for each in health.slow_turns(connection) if each.silent]
    for each in closed:
        state = "has been down since" if each.down_since else "has asked for a pause until"
        at = (each.down_since or each.closed_until).astimezone(UTC)
        yield warning(
            f"{each.label} {state} {at:%Y-%m-%d %H:%M:%S} UTC, with "
            f"{counted(each.waiting, 'loop')} waiting.",
            "Check the provider's status, or give the agent fallbacks. Loops go on once it is up.",
        )
    for turns in silent:
        yield warning(
            f"{turns.agent} has {counted(turns.silent, 'turn')} with no text after a minute. Its "
            f"longest, in loop {turns.loop_id}, has taken {turns.age:,.0f} s.",
            "If its model is not that slow, lower the Provider's read_timeout, to retry sooner.",
        )
    if not closed and not silent:
        yield ok("No provider is known to be down.")
