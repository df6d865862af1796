"""Holds back the controls that a step's own tool, hook or middleware calls, until its commit.

Applied at once, `ctx.loop.stop()` would lock the loop for as long as the tool runs, and cancel the
very call that is about to return.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType

from flask_solidloop.engine.state.change import Change, Control
from flask_solidloop.engine.state.transitions import refresh_message_due_at
from flask_solidloop.store.models.loop import Loop, root_id_of
from flask_solidloop.store.queries import messages
from flask_solidloop.store.queries.rows import LoopRow

_held: ContextVar[Mapping[int, list[Control]]] = ContextVar("held", default=MappingProxyType({}))


@dataclass(frozen=True)
class SentMessage:
    """The control that tells a loop of a message whose row has been written already.

    It is applied even if the step fails, since the step's code may have committed that row.
    """

    loop_id: int
    message_id: int

    def __call__(self, change: Change) -> None:
        if loop := change.lock(self.loop_id):
            refresh_message_due_at(change, loop)

    def withdraw(self, change: Change) -> None:
        messages.withdraw(change.connection, self.loop_id, self.message_id)


@contextmanager
def holding_controls(loop: LoopRow | Loop, controls: list[Control]) -> Iterator[None]:
    """Inside the block, controls on any loop of this family are added to `controls`."""
    root_id = root_id_of(loop) if isinstance(loop, Loop) else loop.root_id
    token = _held.set({**_held.get(), root_id: controls})
    try:
        yield
    finally:
        _held.reset(token)


def held_controls_for(loop: Loop) -> list[Control] | None:
    """The list to add a control to, if the caller runs inside a step of this loop's family."""
    held = _held.get()
    return held.get(root_id_of(loop)) if held else None


def held_controls_for_any(root_ids: Iterable[int]) -> list[Control] | None:
    held = _held.get()
    return next((held[root_id] for root_id in root_ids if root_id in held), None)
