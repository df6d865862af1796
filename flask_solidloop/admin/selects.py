"""What pages read of each table. The database cuts long texts, so their size costs nothing."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB, JSONPATH, aggregate_order_by

from flask_solidloop.store.models import Event, Loop, Message, ToolCall, live_progress
from flask_solidloop.store.models.base import NOW, table_of
from flask_solidloop.store.queries import callbacks as _callbacks
from flask_solidloop.store.states import WaitingFor

LINE, EXCERPT, WHOLE = 200, 20_000, 100_000
"""Characters: in a list, in a transcript, on a page of its own. The rest is a download."""

loop, message = table_of(Loop).c, table_of(Message).c
call, event = table_of(ToolCall).c, table_of(Event).c

HAS_RUN = call.attempts > 0
"""Finding out that a call needs approval takes a moment, but is no attempt."""

IS_UNDECIDED = call.status.in_(["awaiting_approval", "interrupted", "deferred"])

# `engine/state/` writes these errors. Neither the model nor its provider is at fault.
CUT_OFF = [
    "The loop paused during this turn.",
    "The loop was stopped during this turn.",
    "The loop was rewound during this turn.",
    "Its worker shut down.",
]
REFUSED = "check_output refused"
"""How the error of an answer begins that the agent's own check has refused."""

_has_content = (sa.func.octet_length(message.text) > 0) | message.parts.is_not(None)
_is_held = sa.exists().where(call.message_id == message.id, call.finished_at.is_(None))
STANDING = sa.case(
    ((message.role == "user") & (message.status == "failed"), "refused"),
    (message.error.startswith(REFUSED, autoescape=True), "refused"),
    (message.error.in_(CUT_OFF), "cut_off"),
    (message.hidden_in_revision.is_not(None), "rewound"),
    (~message.passed_check & message.hidden & _is_held.correlate(table_of(Message)), "held"),
    (~message.passed_check & (message.hidden | _has_content), "withheld"),
    else_=sa.cast(message.status, sa.Text),
).label("standing")
"""A message's status, or what a check, a control or a rewind has made of it."""

EVENT_LINKS = {
    "loop": event.loop_id,
    "client": event.inbound_session_id,
    "server": event.mcp_session_id,
    "message": event.message_id,
    "call": event.tool_call_id,
}

_LONGEST_UNREAD = 4000
_USAGE_COLUMNS = ("tokens_prompt", "tokens_completion", "tokens_cached", "cost")


def head(column: Any, length: int) -> sa.ColumnElement[str]:
    return sa.func.substr(column, 1, length, type_=sa.Text)


def opening(length: int) -> sa.ScalarSelect[str]:
    """A loop's first message, which stands for a title that it was not given."""
    first = sa.select(head(message.text, length)).where(message.loop_id == loop.id)
    return first.order_by(message.position).limit(1).correlate(table_of(Loop)).scalar_subquery()


def loops() -> sa.Select[Any]:
    return sa.select(
        *loop["id", "agent", "status", "waiting_for", "reason", "frozen", "steps", "parent_id"],
        *loop["tenant", "subject_type", "subject_id", "updated_at", *_USAGE_COLUMNS],
        sa.func.coalesce(loop.title, opening(LINE), "").label("title"),
    )


def messages(length: int) -> sa.Select[Any]:
    columns = sa.select(
        *message["id", "loop_id", "position", "role", "status", "hidden", "is_checkpoint"],
        *message["model", "ttft", "tps", "duration", "due_at", "created_at", *_USAGE_COLUMNS],
        head(message.text, length).label("text"),
        sa.func.octet_length(message.text).label("bytes"),
        STANDING,
    )
    if length == LINE:
        first = sa.select(call.name).where(call.message_id == message.id).order_by(call.position)
        called = first.limit(1).scalar_subquery().label("called")
        return columns.add_columns(called, message.parts.is_not(None).label("has_files"))
    return columns.add_columns(
        *message["error", "meta", "is_estimate", "citations", "provider_calls"],
        sa.extract("epoch", NOW - message.created_at).label("age"),
        head(message.reasoning, length).label("reasoning"),
        sa.func.length(message.reasoning).label("reasoning_length"),
        _attachments().label("attachments"),
    )


def _attachments() -> sa.ColumnElement[Any]:
    is_attachment = sa.cast('$[*] ? (@.type() == "object")', JSONPATH)
    return sa.func.jsonb_path_query_array(sa.cast(message.parts, JSONB), is_attachment)


def calls(length: int) -> sa.Select[Any]:
    edited = sa.cast(call.edited_arguments, sa.Text)
    arguments = sa.func.coalesce(call.filled_arguments, edited, call.raw_arguments)
    is_its_result = (message.loop_id == call.loop_id) & (message.position == call.position)
    columns = sa.select(
        *call["id", "loop_id", "message_id", "name", "status", "attempts", "child_id"],
        sa.case((HAS_RUN, call.duration)).label("duration"),
        *call["decided_by", "created_at", "started_at", "is_answer"],
        head(call.error, length).label("error"),
        head(arguments, length).label("arguments"),
        sa.func.octet_length(arguments).label("argument_bytes"),
        call.edited_arguments.is_not(None).label("is_edited"),
        message.id.label("result_id"),
        head(message.text, length).label("result"),
        sa.func.octet_length(message.text).label("result_bytes"),
    ).outerjoin_from(table_of(ToolCall), table_of(Message), is_its_result)
    if length == LINE:
        return columns
    shown = sa.func.concat_ws(
        " ", arguments, sa.func.md5(call.preview), call.question, call.answers
    )
    return columns.add_columns(
        *call["approved", "has_key", "read_only", "expires_at"],
        *call["question", "answers", "answered_by"],
        call.waits_on.startswith(f"{WaitingFor.RESULT} ").label("waits_for_key"),
        head(call.preview, length).label("preview"),
        sa.func.octet_length(call.preview).label("preview_bytes"),
        head(call.earlier_preview, length).label("earlier_preview"),
        sa.func.octet_length(call.earlier_preview).label("earlier_preview_bytes"),
        sa.case((call.is_answer, _length_of_why())).label("why_length"),
        _progress().label("progress"),
        _attachments().label("result_files"),
        head(sa.cast(call.outside_result, sa.Text), length).label("outside_result"),
        _messages_since().label("messages_since"),
        sa.func.concat_ws(
            "-", call.status, call.attempts, sa.func.md5(shown), _messages_since(newest_id=True)
        ).label("version"),
    )


def _length_of_why() -> sa.ScalarSelect[Any]:
    """A held answer's preview is why it is held, an empty line, and the answer."""
    held = table_of(Message).alias()
    length = sa.select(sa.func.length(call.preview) - sa.func.length(held.c.text) - 2)
    return (
        length.where(held.c.id == call.message_id).correlate(table_of(ToolCall)).scalar_subquery()
    )


def _progress() -> sa.ScalarSelect[Any]:
    """The message, done and total that a running call has last told `ctx.progress`."""
    report = live_progress.c
    last = sa.select(sa.func.json_build_array(report.message, report.done, report.total))
    last = last.where(report.call_id == call.id, report.claim == call.claim)
    return last.correlate(table_of(ToolCall)).scalar_subquery()


def _messages_since(*, newest_id: bool = False) -> sa.ScalarSelect[Any]:
    """The texts of `ToolCall.messages_since`, or the id of the newest."""
    own, unread = table_of(Loop).alias(), table_of(Message).alias()
    texts = aggregate_order_by(head(unread.c.text, _LONGEST_UNREAD), unread.c.id)
    return (
        sa.select(sa.func.max(unread.c.id) if newest_id else sa.func.array_agg(texts))
        .where(IS_UNDECIDED, own.c.id == call.loop_id, unread.c.due_at <= NOW)
        .where(unread.c.loop_id == sa.any_(sa.func.array_append(own.c.ancestors, own.c.id)))
        .correlate(table_of(ToolCall))
        .scalar_subquery()
    )


def events() -> sa.Select[Any]:
    return sa.select(
        *event["id", "kind", "label", "loop_id", "by", "status_code", "duration", "created_at"],
        head(event.error, LINE).label("error"),
    )


def blocks_its_parent() -> sa.ColumnElement[bool]:
    """A paused child whose parent waits for it. Only a person can make either go on."""
    parent = table_of(Loop).alias()
    is_awaited = sa.exists().where(
        *(parent.c.id == loop.parent_id, parent.c.status == "waiting"),
        *(call.loop_id == parent.c.id, call.status == "delegated", call.child_id == loop.id),
    )
    return (loop.status == "paused") & is_awaited.correlate(table_of(Loop))


def given_up_hooks() -> sa.Select[Any]:
    hook = _callbacks.table.c
    given_up = sa.select(*hook["id", "loop_id", "hook", "attempts", "error", "created_at"])
    given_up = given_up.where(hook.error.is_not(None), hook.job_id.is_(None), hook.claim.is_(None))
    return given_up.order_by(hook.id.desc()).limit(10)


def count_up_to(most: int, *conditions: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
    """Count the rows, but stop at `most` + 1, which means "more than `most`"."""
    some = sa.select(sa.literal_column("1")).where(*conditions).limit(most + 1).subquery()
    return sa.select(sa.func.count()).select_from(some).scalar_subquery()
