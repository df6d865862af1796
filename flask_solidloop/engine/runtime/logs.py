"""Puts a loop's id on what is logged while it is worked on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("flask_solidloop")

_loop_id: ContextVar[int | None] = ContextVar("solidloop_loop_id", default=None)


@contextmanager
def about_loop(loop_id: int) -> Iterator[None]:
    token = _loop_id.set(loop_id)
    try:
        yield
    finally:
        _loop_id.reset(token)


def add_loop_id(record: logging.LogRecord) -> bool:
    """A log filter that sets `record.loop_id`. Only our own messages get it as a prefix too."""
    if (loop_id := _loop_id.get()) is not None:
        vars(record).setdefault("loop_id", loop_id)
        if record.name == logger.name:
            record.msg = f"Loop {loop_id}: {record.msg}"
    return True


logger.addFilter(add_loop_id)
