"""Applies a POST: a new message, an edit, a regenerate, or answers and decisions."""

import re
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from flask import abort

from flask_solidloop.content import Content, Document, Image, attachments_of, parts_of
from flask_solidloop.engine.api import chats
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.question_form import answer_from, fields_of
from flask_solidloop.store.models import Loop, Message, ToolCall
from flask_solidloop.store.queries import calls, loops
from flask_solidloop.store.queries.chats import FROM_CHAT
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus, MessageStatus, Role
from flask_solidloop.web.chat import parts
from flask_solidloop.web.chat.options import ChatOptions
from flask_solidloop.web.chat.posted import Posted, content_of

LONGEST_REASON = 2000


def post_message(
    runtime: Runtime,
    options: ChatOptions,
    subject: object,
    loop: Loop | None,
    posted: Posted,
    url: str,
) -> Loop:
    key, session = posted.message["id"], runtime.db.session
    if loop and (posted.is_edit or posted.regenerates):
        loops.lock_lineage(session.connection(), loop.id)  # Against the same POST sent twice.
    known = _known_message(session, loop, key) if loop else None
    if known and not known.meta.get(FROM_CHAT):
        if not (options.shows_hosts_messages and known.role is Role.USER):
            abort(409, "That id is taken. Give the message another.")
        if not posted.regenerates:
            raise chats.Refused("acted")

    if loop and known and posted.regenerates:
        _run_before_send(options, subject, known.content)
        chats.regenerate(runtime, loop, known)
    elif not (loop and known):
        content = content_of(posted.message, options.uploads, {})
        _run_before_send(options, subject, content)
        if loop is None:
            return chats.start(runtime, options.agent, subject, posted.chat_id, content, key)
        chats.send(runtime, loop, content, key)
    elif posted.is_edit:
        content = content_of(posted.message, options.uploads, dict(_files_of(known, url)))
        if parts_of(content) != parts_of(known.content):
            _run_before_send(options, subject, content)
            chats.edit(runtime, loop, known, content, key)
    return loop


def _known_message(session: Any, loop: Loop, ui_id: str) -> Message | None:
    """A message that the host has sent without a key goes by its row's id."""
    rows = sa.select(Message).filter_by(loop_id=loop.id)
    rows = rows.where(Message.status != MessageStatus.CANCELLED)
    found: Message | None = session.scalar(rows.filter_by(key=ui_id))
    if found is None and (keyless := re.fullmatch(r"message-([0-9]{1,18})", ui_id)):
        found = session.scalar(rows.filter_by(id=int(keyless[1]), key=None, hidden=False))
        return found if found and found.role is Role.USER else None
    return found


def post_decisions(
    runtime: Runtime, options: ChatOptions, by: object, loop: Loop, message: Json
) -> None:
    """Take what answers an open question or decides an open approval. The rest is ignored."""
    session = runtime.db.session
    loops.lock_lineage(session.connection(), loop.id)
    answers = {str(part.get("toolCallId")): part for part in message["parts"]}
    decisions = {str(member(part, "approval").get("id")): part for part in message["parts"]}
    for call in [*loop.pending_questions, *loop.pending_approvals]:
        row = calls.read(session.connection(), call.id)
        if row and row.question:
            number = len(row.answers or ())
            part = answers.get(parts.question_id(row.id, number, row.question["message"]), {})
            _answer(call, row.question, part, by)
        elif row and _is_customers(row, options):
            part = decisions.get(parts.approval_id(row.id, row.filled_arguments, row.preview), {})
            _decide(call, member(part, "approval"), by)


def _is_customers(call: CallRow, options: ChatOptions) -> bool:
    is_open = call.status is CallStatus.AWAITING_APPROVAL
    return is_open and call.name in options.approvals and not call.is_answer


def _answer(call: ToolCall, question: Json, part: Json, by: object) -> None:
    try:
        if part.get("state") == "output-error":
            call.decline(by=by)
        elif part.get("state") == "output-available" and "typed" in part:  # From the widget's form.
            typed = {name: str(text) for name, text in member(part, "typed").items()}
            call.answer(answer_from(fields_of(question["schema"]), typed), by=by)
        elif part.get("state") == "output-available":
            call.answer(part.get("output"), by=by)
    except ValueError as error:
        abort(422, str(error))


def _decide(call: ToolCall, approval: Json, by: object) -> None:
    if approval.get("approved") is True:
        call.approve(by=by)
    elif approval.get("approved") is False:
        reason = str(approval.get("reason") or "")[:LONGEST_REASON]
        call.reject(
            f"It was the user, who wrote: {reason}" if reason else "It was the user.", by=by
        )


def _files_of(message: Message, chat_url: str) -> Iterator[tuple[str, Image | Document]]:
    for number, file in enumerate(attachments_of(message.content)):
        yield parts.file_url(chat_url, message.id, number), file


def _run_before_send(options: ChatOptions, subject: object, content: Content) -> None:
    if options.before_send:
        awaited(options.before_send(subject, content))
