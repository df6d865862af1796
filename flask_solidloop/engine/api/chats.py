"""What a customer may do to a chat. Each call joins the transaction of `db.session`.

A customer never undoes what the staff has done: a pause, a freeze, or a call that it has to decide.
"""

from collections.abc import Callable
from typing import Any, cast

import sqlalchemy as sa

from flask_solidloop.agent import AnyAgent
from flask_solidloop.content import Content
from flask_solidloop.engine.api.verbs import EngineVerbs
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.state import controls, rewind, transitions
from flask_solidloop.engine.state.change import Change
from flask_solidloop.engine.state.commit import change_in_host_transaction
from flask_solidloop.errors import InvalidTransition, SolidLoopError
from flask_solidloop.store.models import Loop, Message, ToolCall
from flask_solidloop.store.models.base import id_of
from flask_solidloop.store.queries import calls, chats, loops, messages
from flask_solidloop.store.queries.rows import LoopRow
from flask_solidloop.store.states import CallStatus, LoopStatus, Reason

MAX_PENDING = 20


class Refused(SolidLoopError):
    """The chat's state does not allow that. The text is for the customer, and `code` names it."""

    TEXTS = {
        "closed": "This chat is closed. Start a new one.",
        "with_staff": "This chat is waiting for our staff.",
        "acted": "That can no longer be changed, since it has been acted on. Send a new message.",
        "too_many": "Wait for an answer before you send more.",
        "kept": "This chat has to be kept, and cannot be deleted.",
        "outdated": "The chat has changed. Look at it again.",
    }

    def __init__(self, code: str) -> None:
        super().__init__(self.TEXTS[code])
        self.code = code


def start(
    runtime: Runtime,
    agent: type[AnyAgent],
    subject: object,
    chat_id: str,
    content: Content,
    key: str,
) -> Loop:
    verbs, marks = cast(EngineVerbs, runtime.verbs), {"key": key, "meta": {chats.FROM_CHAT: True}}
    loop = verbs.start(agent, content, subject, None, None, chat_id, None, None, None, marks)
    send(runtime, loop, content, key)  # Another request may just have started it.
    return loop


def send(runtime: Runtime, loop: Loop, content: Content, key: str) -> None:
    if loop.frozen:
        raise Refused("closed")
    if len(messages.pending(runtime.db.session.connection(), id_of(loop))) >= MAX_PENDING:
        raise Refused("too_many")
    cast(EngineVerbs, runtime.verbs).send(loop, content, key, None, meta={chats.FROM_CHAT: True})


def edit(runtime: Runtime, loop: Loop, old: Message, content: Content, key: str) -> None:
    """Replace a message and all after it. The new one takes its key."""
    old_id = id_of(old)

    def take_out(change: Change, row: LoopRow) -> None:
        current = change.session.get_one(Message, old_id, populate_existing=True)
        if current.due_at:
            from_it_on = chats.pending_from(row.id, old_id)
            for pending_id in change.connection.scalars(from_it_on).all():
                controls.withdraw(change, row, pending_id)
        elif not current.hidden:
            _rewind(change, row, old_id)
        messages.update(change.writes, old_id, key=None)

    _change(runtime, loop, take_out)
    send(runtime, loop, content, key)


def regenerate(runtime: Runtime, loop: Loop, asked: Message) -> None:
    """Ask for the answer to that message again, or go on if there was none. No past call runs."""
    start = asked.position

    def ask_again(change: Change, row: LoopRow) -> None:
        if start is None or asked.hidden:
            return
        of_loop = sa.select(Message).filter_by(loop_id=row.id, hidden=False)
        later = of_loop.where(Message.position > start).order_by(Message.position)
        following = change.session.scalar(
            later.where(Message.meta.has_key(chats.FROM_CHAT)).limit(1)
        )
        if following is None and row.status.is_live:
            return
        last = messages.last_in_prompt(
            change.connection, row.id, following.position if following else None
        )
        if first := last.id if last.is_answer else following.id if following else None:
            _rewind(change, row, first)
        row.needs_turn = True
        transitions.reopen(change, row)

    _change(runtime, loop, ask_again)


def stop(runtime: Runtime, loop: Loop) -> None:
    if loop.status.is_live:
        _change(runtime, loop, lambda c, row: controls.stop(c, row) if row.status.is_live else None)


def delete(runtime: Runtime, loop: Loop) -> None:
    def remove(change: Change, row: LoopRow) -> None:
        begun = sa.select(ToolCall.id).where(calls.is_in_family(row.id), ToolCall.attempts > 0)
        begun = begun.where(ToolCall.finished_at.is_(None), ~calls.table.c.read_only)
        if change.connection.scalar(begun.where(ToolCall.child_id.is_(None)).limit(1)):
            raise Refused("kept")  # Its outcome would never be recorded.
        on_record = ToolCall.approved | ToolCall.decided_by.is_not(None) | calls.table.c.has_key
        recorded = sa.select(ToolCall.id).where(calls.is_in_family(row.id), on_record)
        if change.connection.scalar(recorded.limit(1)):
            return _take_from_customer(change, row)
        try:
            return controls.delete(change, row)
        except SolidLoopError:  # A row of the host's refers to it.
            raise Refused("kept") from None

    _change(runtime, loop, remove)


def _take_from_customer(change: Change, loop: LoopRow) -> None:
    """Without its key the loop is no chat, and the staff's record of who decided what stays."""
    if loop.status is not LoopStatus.COMPLETED or loop.message_due_at:
        controls.stop(change, loop)
    change.connection.execute(loops.table.update().filter_by(id=loop.id).values(key=None))


def _change(runtime: Runtime, loop: Loop, edit: Callable[[Change, LoopRow], Any]) -> None:
    with change_in_host_transaction(runtime) as change:
        row = change.lock(id_of(loop))
        if row is None or row.frozen:
            raise Refused("closed")
        undecided = sa.select(ToolCall.id).filter_by(status=CallStatus.INTERRUPTED)
        is_paused = row.status is LoopStatus.PAUSED and row.reason is not Reason.REWOUND
        if is_paused or change.connection.scalar(undecided.where(calls.is_in_family(row.id))):
            raise Refused("with_staff")
        edit(change, row)


def _rewind(change: Change, row: LoopRow, message_id: int) -> None:
    try:
        rewind.rewind(change, row, message_id, force=False)
    except InvalidTransition:
        raise Refused("acted") from None
