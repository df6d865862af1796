"""The doctor's checks. Each is a function of the runtime that yields findings."""

from collections.abc import Callable, Collection, Iterator

import psycopg
import sqlalchemy as sa

from flask_solidloop.cli.checks import app, database, outages, providers, schedules, workers
from flask_solidloop.cli.checks.finding import Finding, Status, fault
from flask_solidloop.engine.runtime import Runtime

Check = Callable[[Runtime], Iterator[Finding]]

# Each with the check that has to pass first.
CHECKS: dict[str, tuple[Check, str | None]] = {
    "database": (database.database, None),
    "pooler": (database.pooler, "database"),
    "listen": (database.listen, "database"),
    "schema": (database.schema, "database"),
    "pool": (database.pool, "schema"),
    "workers": (workers.workers, "schema"),
    "reaper": (workers.reaper, "schema"),
    "backlog": (workers.backlog, "schema"),
    "locks": (workers.locks, "schema"),
    "outages": (outages.outages, "schema"),
    "schedules": (schedules.schedules, "schema"),
    "loops": (app.loops, "schema"),
    "admin": (app.admin, None),
    "agents": (app.agents, None),
}
ONLINE_CHECKS: dict[str, tuple[Check, str | None]] = {"providers": (providers.providers, None)}
_ALL = CHECKS | ONLINE_CHECKS

_FIXES: dict[type, str] = {
    psycopg.errors.QueryCanceled: "Look in pg_stat_activity for what locks or loads the database.",
    psycopg.errors.InsufficientPrivilege: (
        "Grant the app's role the use of the schemas solid_loop and dramatiq, and of their tables."
    ),
}
_USUAL_FIX = "Check that SQLALCHEMY_DATABASE_URI names a running database that takes connections."


def examine(runtime: Runtime, chosen: Collection[str]) -> Iterator[tuple[str, Finding]]:
    """Runs these checks and those that they depend on."""
    wanted, unwell = {each for name in chosen for each in _with_prerequisites(name)}, set()
    for name, (check, needs) in _ALL.items():
        if name not in wanted:
            continue
        skipped = Finding(Status.SKIPPED, f"It needs the {needs}.")
        for finding in [skipped] if needs in unwell else _findings(check, runtime):
            if finding.status in (Status.FAULT, Status.SKIPPED):
                unwell.add(name)
            yield name, finding


def _with_prerequisites(name: str | None) -> list[str]:
    return [name, *_with_prerequisites(_ALL[name][1])] if name else []


def _findings(check: Check, runtime: Runtime) -> list[Finding]:
    try:
        return list(check(runtime))
    except (sa.exc.SQLAlchemyError, psycopg.Error) as error:
        cause = getattr(error, "orig", None) or error
        return [fault(" ".join(str(cause).split()), _FIXES.get(type(cause), _USUAL_FIX))]
