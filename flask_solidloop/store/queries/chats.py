"""Finds a subject's chats, and reads what its customer may be shown of them."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import calls, loops, messages
from flask_solidloop.store.queries.progress import LONGEST_RESULT
from flask_solidloop.store.states import MessageStatus, Role

FROM_CHAT = "from_chat"
"""In the `meta` of what the customer has posted. The host's own messages may be internal."""
LONGEST_TITLE = 100

_message, _call = messages.table.c, calls.table.c
_IS_FROM_CHAT = _message.meta.has_key(FROM_CHAT)
_IS_PENDING = _message.due_at <= sa.func.clock_timestamp()


def of_subject(agent: str, subject: object) -> sa.Select[Any]:
    """The loops that are this subject's chats with that agent, the newest first."""
    return Loop.for_subject(subject).where(Loop.key.is_not(None), loops.STARTED_AS.in_([agent]))


def with_titles(chats: sa.Select[Any], *, with_hosts: bool) -> sa.Select[Any, Any]:
    """Not `loop.title`, which is for the admin, but the start of the first message shown."""
    first = sa.select(sa.func.substr(_message.text, 1, LONGEST_TITLE)).order_by(_message.position)
    first = first.where(_message.loop_id == Loop.id, _is_shown(with_hosts))
    first = first.where(~_message.hidden | _IS_PENDING).order_by(_message.id)
    return chats.add_columns(first.limit(1).scalar_subquery())


def standing(connection: sa.Connection, loop_id: int) -> Any:
    columns = loops.table.c["status", "waiting_for", "draft_id", "next_position", "frozen"]
    return connection.execute(sa.select(*columns).filter_by(id=loop_id)).first()


def user_messages(loop_id: int, *, with_hosts: bool) -> sa.Select[Any]:
    """Those that begin an exchange, the newest first, with the pending and the refused ones."""
    is_refused = _message.status == MessageStatus.FAILED
    rows = sa.select(*_message["id", "key", "position", "status", "text", "parts"])
    rows = rows.add_columns(_IS_FROM_CHAT.label("is_from_chat"))
    rows = rows.where(_message.loop_id == loop_id, _is_shown(with_hosts))
    rows = rows.where(~_message.hidden | _IS_PENDING | is_refused)
    return rows.order_by(_message.position.desc().nulls_first(), _message.id.desc())


def pending_from(loop_id: int, message_id: int) -> sa.Select[Any]:
    """The ids of the customer's messages that the model has yet to read, from that one on."""
    ids = sa.select(_message.id).where(_message.loop_id == loop_id, _message.id >= message_id)
    return ids.where(_IS_FROM_CHAT, _message.due_at.is_not(None))


def _is_shown(with_hosts: bool) -> sa.ColumnElement[bool]:
    is_posted = ~_message.meta.has_key("generated") if with_hosts else _IS_FROM_CHAT
    return sa.and_(_message.role == Role.USER, is_posted)


def replies(connection: sa.Connection, loop_id: int, start: int, end: int | None) -> Sequence[Any]:
    """The assistant's messages between these positions."""
    columns = "id", "position", "text", "reasoning", "parts", "citations", "passed_check"
    rows = sa.select(*_message[columns]).filter_by(loop_id=loop_id, role=Role.ASSISTANT)
    rows = rows.where(~_message.hidden, _message.position >= start).order_by(_message.position)
    return connection.execute(rows if end is None else rows.where(_message.position < end)).all()


def calls_since(
    connection: sa.Connection, loop_id: int, message_id: int, *, own: bool, names: Sequence[str]
) -> Sequence[Any]:
    """The family's calls from that message on that have asked, or have one of these names.

    With `own`, also all of this loop's. A child's call has the `root_message_id` that led to it.
    """
    is_own = _call.loop_id == loop_id
    is_wanted = _call.question.is_not(None) | _call.answers.is_not(None) | _call.name.in_(names)
    has_result = (_message.loop_id == _call.loop_id) & (_message.position == _call.position)
    delegating = calls.table.alias()
    ancestry = sa.select(sa.func.array_append(loops.table.c.ancestors, loops.table.c.id))
    ancestry = ancestry.where(loops.table.c.id == _call.loop_id).correlate(calls.table)
    led_to_it = sa.select(delegating.c.message_id).where(
        delegating.c.loop_id == loop_id,
        delegating.c.child_id
        == sa.any_(sa.cast(ancestry.scalar_subquery(), sa.ARRAY(sa.BigInteger))),
    )
    root_message_id = sa.case((is_own, _call.message_id), else_=led_to_it.scalar_subquery())
    rows = sa.select(
        *_call["id", "name", "status", "approved", "preview", "question", "answers"],
        *_call["raw_arguments", "filled_arguments", "decided_at"],
        is_own.label("is_own"),
        root_message_id.label("root_message_id"),
        sa.func.substr(_message.text, 1, LONGEST_RESULT if own else 0).label("result"),
    )
    rows = rows.outerjoin_from(calls.table, messages.table, has_result).order_by(_call.id)
    rows = rows.where(calls.is_in_family(loop_id), _call.message_id >= message_id, ~_call.is_answer)
    return connection.execute(rows.where(is_wanted | is_own if own else is_wanted)).all()
