"""Applies the three retention settings: when asked to, and in workers on a timer."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from threading import Event

import sqlalchemy as sa

from flask_solidloop.config import Settings
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.limits import FURTHEST
from flask_solidloop.store.queries import loops, pruning
from flask_solidloop.store.queries.expiry import (
    Expired,
    ExpiredEvents,
    ExpiredInboundSessions,
    ExpiredLoops,
)

LONGEST_INTERVAL = 600


@dataclass
class Pruned:
    """What `solidloop.prune()` deleted: the number of `events`, inbound sessions and `loops`.

    A loop's children, and all that it stored, are deleted with it and not counted.
    """

    events: int = 0
    mcp_inbound_sessions: int = 0
    loops: int = 0
    held: dict[str, str] = field(default_factory=dict)
    """What a foreign key of the host's kept, and from which table: `{"loop 7": "ticket"}`."""

    @property
    def total(self) -> int:
        """The sum of the three counts."""
        return self.events + self.mcp_inbound_sessions + self.loops

    def __str__(self) -> str:
        counts = [(getattr(self, kind.name), kind.noun) for kind in _KINDS]
        said = [f"{count:,} {noun}{'s' * (count != 1)}" for count, noun in counts]
        return f"{said[0]}, {said[1]} and {said[2]}"


# Loops last, so that a dry run counts the same events as a real one.
_KINDS: tuple[type[Expired], ...] = ExpiredEvents, ExpiredInboundSessions, ExpiredLoops


def retentions(settings: Settings) -> dict[type[Expired], float]:
    """The seconds that each kind of row is kept for, if a setting limits that."""
    spans = settings.event_retention, settings.mcp_inbound_session_retention
    chosen = zip(_KINDS, [*spans, settings.loop_retention], strict=True)
    return {kind: min(span, FURTHEST.total_seconds()) for kind, span in chosen if span}


def count(runtime: Runtime) -> Pruned:
    """Count what `prune` would delete. Only deleting shows what the host's foreign keys hold."""
    due = Pruned()
    with _expired(runtime) as (connection, kinds):
        for expired in kinds:
            setattr(due, expired.name, expired.count(connection))
    return due


def prune(runtime: Runtime) -> Pruned:
    pruned = Pruned()
    for _ in batches(runtime, pruned):
        pass
    return pruned


def batches(runtime: Runtime, pruned: Pruned, *, give_way: bool = False) -> Iterator[int]:
    """Adds each batch to `pruned`, and yields its size. The caller may stop after any."""
    with _expired(runtime) as (connection, kinds):
        for expired in kinds:
            for batch in pruning.batches(connection, expired, give_way=give_way):
                setattr(pruned, expired.name, getattr(pruned, expired.name) + batch.deleted)
                pruned.held |= {f"{expired.noun} {key}": by for key, by in batch.held.items()}
                yield batch.deleted + len(batch.held)


def keep_pruning(runtime: Runtime, stopped: Event) -> None:
    """The body of a worker's pruner thread. It skips its turn while another worker prunes."""
    spans = retentions(runtime.settings).values()
    interval = min(max(min(spans, default=0) / 10, 1), LONGEST_INTERVAL)
    pause = random.uniform(0, interval / 10)
    while spans and not stopped.wait(pause):
        pruned, pause = Pruned(), interval
        try:
            for _ in batches(runtime, pruned, give_way=True):
                if stopped.wait(0.01):
                    break
        except Exception as error:
            logger.warning("Pruning has to wait: %s", error.__cause__ or error)
        if pruned.total:
            logger.info("Pruned %s.", pruned)
        if pruned.held:
            tables = ", ".join(sorted(set(pruned.held.values())))
            logger.info("Expired rows kept for foreign keys in %s: %s.", tables, len(pruned.held))


@contextmanager
def _expired(runtime: Runtime) -> Iterator[tuple[sa.Connection, list[Expired]]]:
    with runtime.engine.connect().execution_options(isolation_level="READ COMMITTED") as connection:
        with connection.begin():
            runtime.require_schema(connection)
            now = loops.clock(connection)
        spans = retentions(runtime.settings)
        yield connection, [kind(now - timedelta(seconds=span)) for kind, span in spans.items()]
