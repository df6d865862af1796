"""OpenTelemetry's instruments, if it is installed. They do nothing until a provider is set."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from weakref import WeakSet

import sqlalchemy as sa

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.engine.runtime.tracing import IS_INSTALLED
from flask_solidloop.store.queries import health
from flask_solidloop.store.queries.queue import Queue
from flask_solidloop.store.states import LoopStatus

if IS_INSTALLED:
    from opentelemetry.metrics import (
        CallbackOptions,
        Histogram,
        Meter,
        Observation,
        get_meter,
        get_meter_provider,
    )

_SECONDS = [0.01 * 2**power for power in range(17)]
_TOKENS = [4.0**power for power in range(14)]
_INFERENCE = "gen_ai.client.inference"


class Instruments:
    """A process has one set, since a meter ignores a second gauge of the same name."""

    def __init__(self, meter: Meter) -> None:
        def seconds(name: str) -> Histogram:
            return meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)

        self.runtimes = WeakSet[Runtime]()
        self.request_duration = seconds(f"{_INFERENCE}.duration")
        self.time_to_first_chunk = seconds(f"{_INFERENCE}.time_to_first_chunk")
        self.tool_duration = seconds("gen_ai.execute_tool.duration")
        self.token_totals = {
            kind: meter.create_counter(f"{_INFERENCE}.usage.{kind}_tokens", "{token}")
            for kind in ("input", "output", "cache_read.input", "cache_write.input")
        }
        self.tokens_per_request = {
            kind: meter.create_histogram(
                f"{_INFERENCE}.operation.{kind}_tokens",
                "{token}",
                explicit_bucket_boundaries_advisory=_TOKENS,
            )
            for kind in ("input", "output")
        }
        for name, read, unit, description in (
            ("loops", _loops, "{loop}", "Loops by status."),
            ("backlog.size", _backlog_size, "{job}", "Jobs that are due, and wait for a worker."),
            ("backlog.age", _backlog_age, "s", "How long the oldest of those jobs has waited."),
        ):
            callback = partial(self._observe, read)
            meter.create_observable_gauge(f"solidloop.{name}", [callback], unit, description)

    def _observe(
        self, read: Callable[[sa.Connection], list[Observation]], options: CallbackOptions
    ) -> Iterator[Observation]:
        """Yields nothing while the database is unavailable: a zero would scale workers down."""
        for runtime in list(self.runtimes):
            try:
                with runtime.engine.connect() as connection:
                    yield from read(connection)
            except sa.exc.SQLAlchemyError as error:
                logger.warning("A gauge cannot be read: %s", error.__cause__ or error)


def _loops(connection: sa.Connection) -> list[Observation]:
    counts = health.loops_by_status(connection)
    return [Observation(counts.get(s, 0), {"solidloop.loop.status": s.value}) for s in LoopStatus]


def _backlog_size(connection: sa.Connection) -> list[Observation]:
    return [Observation(health.backlog(connection, q)[0], _labels(q)) for q in Queue]


def _backlog_age(connection: sa.Connection) -> list[Observation]:
    return [Observation(health.backlog(connection, q)[1], _labels(q)) for q in Queue]


def _labels(queue: Queue) -> dict[str, str]:
    return {"solidloop.queue": queue.name.lower()}


instruments = Instruments(get_meter("flask_solidloop")) if IS_INSTALLED else None


def observe(runtime: Runtime) -> None:
    """Have the gauges read this app's database whenever metrics are collected."""
    if instruments:
        instruments.runtimes.add(runtime)


def active() -> Instruments | None:
    """The instruments, if the app has set a provider. The API's stand-ins cannot be flushed."""
    return instruments if instruments and hasattr(get_meter_provider(), "force_flush") else None
