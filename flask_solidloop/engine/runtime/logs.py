"""Puts a loop's id on what is logged while it is worked on."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("flask_solidloop")

_loop_id: ContextVar[int | None] = ContextVar("solidloop_loop_id", default=None)
_is_deleted: ContextVar[Callable[[], bool]] = ContextVar("solidloop_is_deleted", default=bool)


@contextmanager
def about_loop(loop_id: int) -> Iterator[None]:
    token = _loop_id.set(loop_id)
    try:
        yield
    finally:
        _loop_id.reset(token)


@contextmanager
def quiet_once_deleted(is_deleted: Callable[[], bool]) -> Iterator[None]:
    """Log no traceback once the loop is deleted: any code that reads its rows then raises."""
    token = _is_deleted.set(is_deleted)
    try:
        yield
    finally:
        _is_deleted.reset(token)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    return not (record.exc_info and _is_deleted.get()())


def add_loop_id(record: logging.LogRecord) -> bool:
    """A log filter that sets `record.loop_id`. Only our own messages get it as a prefix too."""
    if (loop_id := _loop_id.get()) is not None:
        vars(record).setdefault("loop_id", loop_id)
        if record.name == logger.name:
            record.msg = f"Loop {loop_id}: {record.msg}"
    return True


logger.addFilter(_is_worth_logging)
logger.addFilter(add_loop_id)
