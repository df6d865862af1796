"""The stdio servers that this process keeps running between calls, one for each loop's session."""

from __future__ import annotations

import atexit
import os
import time
from dataclasses import dataclass, field
from threading import Lock, Thread
from weakref import WeakValueDictionary

from flask_solidloop.mcp.child import Child

MAX_CHILDREN = 32
IDLE_SECONDS = 600.0
_SWEEP_SECONDS = 1.0


@dataclass(eq=False)
class PooledChild:
    """A running stdio server in the pool, with what decides when it is ended."""

    child: Child
    launch: object
    """Its command, environment and folder. A child that was started otherwise is not reused."""
    users: int = 1
    has_served_a_call: bool = False
    used_at: float = field(default_factory=time.monotonic)


class ChildPool:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.end_all)

    def _reset(self) -> None:
        self._lock = Lock()
        self._by_key: dict[str, PooledChild] = {}
        self._starting: WeakValueDictionary[str, Lock] = WeakValueDictionary()
        self._is_sweeping = False

    def lock_of(self, key: str) -> Lock:
        """Held while a child starts, so that the parallel calls of one turn get the same one."""
        with self._lock:
            return self._starting.setdefault(key, Lock())

    def acquire(self, key: str, launch: object) -> PooledChild | None:
        with self._lock:
            pooled = self._by_key.get(key)
            if pooled is None or pooled.launch != launch or not pooled.child.is_alive:
                return None
            pooled.users += 1
            return pooled

    def add(self, key: str, pooled: PooledChild) -> None:
        with self._lock:
            replaced, self._by_key[key] = self._by_key.get(key), pooled
            if not self._is_sweeping:
                self._is_sweeping = True
                Thread(target=self._keep_sweeping, name="solidloop-stdio", daemon=True).start()
        _end([replaced] if replaced else [])
        self._sweep()

    def release(self, pooled: PooledChild) -> None:
        with self._lock:
            pooled.users -= 1
            pooled.used_at = time.monotonic()

    def end_all(self) -> None:
        with self._lock:
            ending, self._by_key = list(self._by_key.values()), {}
        _end(ending)

    def _keep_sweeping(self) -> None:
        while True:
            time.sleep(_SWEEP_SECONDS)
            self._sweep()

    def _sweep(self) -> None:
        """End dead, long idle and surplus servers, first those that have served no call."""
        with self._lock:
            idle = sorted(
                (pooled.child.is_alive, pooled.has_served_a_call, pooled.used_at, key)
                for key, pooled in self._by_key.items()
                if not pooled.users
            )
            surplus, since = len(self._by_key) - MAX_CHILDREN, time.monotonic() - IDLE_SECONDS
            ending = [
                self._by_key.pop(key)
                for place, (is_alive, _, used_at, key) in enumerate(idle)
                if place < surplus or used_at < since or not is_alive
            ]
        _end(ending)


def _end(ending: list[PooledChild]) -> None:
    """End these servers. All are asked to exit first, so that their grace periods overlap."""
    for pooled in ending:
        pooled.child.close_input()
    for pooled in ending:
        pooled.child.end()


children = ChildPool()
