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


def label(record: logging.LogRecord) -> bool:
    """A filter for our logger and the app's."""
    if (loop_id := _loop_id.get()) is not None:
        vars(record).setdefault("loop_id", loop_id)
        if isinstance(record.msg, str):  # A structured logger's is not.
            record.msg = f"Loop {loop_id}: {record.msg}"
    return True


logger.addFilter(label)
