"""OpenTelemetry, if it is installed. A loop's row carries its run's trace from job to job."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from flask_solidloop.store.queries.rows import LoopRow

if IS_INSTALLED := find_spec("opentelemetry") is not None:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    _tracer = trace.get_tracer("flask_solidloop")
    _propagator = TraceContextTextMapPropagator()


def begin_run(loop: LoopRow) -> None:
    """Its span is the parent of the run's steps. It ends at once: no process lasts for the run."""
    if IS_INSTALLED:
        facts = _about(loop) | {"gen_ai.operation.name": "invoke_agent"}
        carrier: dict[str, str] = {}
        with _tracer.start_as_current_span(f"invoke_agent {loop.agent}", attributes=facts):
            _propagator.inject(carrier)
        loop.trace_parent = carrier.get("traceparent")


@contextmanager
def span(
    loop: LoopRow, name: str, operation: str | None, *, is_client: bool = False
) -> Iterator[trace.Span | None]:
    """A step's span, or `None` when nobody records it."""
    if not IS_INSTALLED or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield None
        return
    with _tracer.start_as_current_span(
        name,
        _propagator.extract({"traceparent": loop.trace_parent or ""}),
        trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL,
        _about(loop) | ({"gen_ai.operation.name": operation} if operation else {}),
        # An exception's text may quote a message.
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        yield current if current.is_recording() else None


def fail(current: trace.Span, kind: str) -> None:
    current.set_attribute("error.type", kind)
    current.set_status(trace.StatusCode.ERROR)


def _about(loop: LoopRow) -> dict[str, Any]:
    return {"gen_ai.agent.name": loop.agent, "gen_ai.conversation.id": str(loop.id)}
