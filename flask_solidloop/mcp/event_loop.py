"""Runs the host's coroutines on one event loop per process.

An async client binds its connections to the loop that first used them, so a loop for each call or
each thread would break a client that lives at module level.
"""

from __future__ import annotations

import asyncio
import inspect
import os
from collections.abc import Coroutine
from functools import cache
from threading import Lock, Thread
from typing import Any

from flask_solidloop.errors import ConfigurationError

_starting = Lock()


def awaited(value: Any) -> Any:
    """Waits for a coroutine, which inherits this thread's app context. Other values pass."""
    if not inspect.iscoroutine(value):
        return value
    with _starting:
        loop = _loop_of(os.getpid())
    if asyncio._get_running_loop() is loop:
        value.close()
        raise ConfigurationError(
            "An async tool called another through a blocking call, which would wait for itself. "
            "Await that function, or make the call with asyncio.to_thread()."
        )
    result, error = asyncio.run_coroutine_threadsafe(_caught(value), loop).result()
    if error:
        raise error
    return result


async def _caught(coroutine: Coroutine[Any, Any, Any]) -> tuple[Any, BaseException | None]:
    """A `SystemExit` that left its task would stop the loop for every other caller."""
    try:
        return await coroutine, None
    except BaseException as error:
        return None, error


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """The event loop of this process id. A forked child does not inherit its parent's thread."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="solidloop-asyncio", daemon=True).start()
    return loop
