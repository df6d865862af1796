"""Asks whoever is at the terminal for the approvals and the answers that a loop waits for."""

import getpass
import json
from datetime import UTC

import click
import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.cli.terminal import Terminal, escape_controls
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.mcp.question_form import Field, answer_from, fields_of
from flask_solidloop.mcp.questions import Question
from flask_solidloop.store.host_session import commit_keeping_rows
from flask_solidloop.store.models import Loop, ToolCall
from flask_solidloop.store.queries import calls


def prompt_for(session: Session, loop: Loop, terminal: Terminal) -> bool:
    """Ask about the first call that waits for a person. Returns whether there was one."""
    if not loop.status.is_live or not (waiting := loop.pending_approvals + loop.pending_questions):
        return False
    call, by = waiting[0], f"{getpass.getuser()} (terminal)"
    try:
        if call.question:
            _answer(session, call, call.question, by, terminal)
        else:
            _approve(session, call, by, terminal)
        session.commit()
    except (InvalidTransition, ValueError) as error:
        terminal.note(str(error), "yellow")
    return True


def approval_deadline(session: Session, call: ToolCall) -> str | None:
    """A sentence that says when `approval_timeout` rejects the call, if it ever does."""
    at = session.scalar(sa.select(calls.table.c.expires_at).filter_by(id=call.id))
    if at is None:
        return None
    what = "the answer" if call.is_answer else call.name
    return f"If nobody decides, {what} is rejected at {at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC."


def _approve(session: Session, call: ToolCall, by: str, terminal: Terminal) -> None:
    arguments = json.dumps(call.arguments, indent=2, ensure_ascii=False)
    what = "The answer is held." if call.is_answer else f"{call.name} needs approval: {arguments}"
    lines = [what, call.earlier_preview and f"It was approved as: {call.earlier_preview}"]
    lines += [call.preview and f"{'Now it is: ' if call.earlier_preview else ''}{call.preview}"]
    unread = call.messages_since
    lines += [f"The user has written since: {message.text}" for message in unread]
    lines += [approval_deadline(session, call)]
    terminal.note("\n".join(filter(None, lines)), "yellow")
    commit_keeping_rows(session)  # A person may take long, and decides on the call as it is shown.
    if not click.confirm("Approve it?", default=None, err=True):
        call.reject("", by=by)
    elif call.messages_since == unread:  # Or it is asked again, with what the user has written.
        call.approve(by=by)


def _answer(
    session: Session, call: ToolCall, question: Question, by: str, terminal: Terminal
) -> None:
    lines = [question.error, f"{call.name} asks: {question.message}", "Answer nothing to decline."]
    terminal.note("\n".join(filter(None, lines)), "yellow")
    commit_keeping_rows(session)
    fields = fields_of(question.schema)
    typed = {field.name: _read(field) for field in fields}
    if any(text.strip() for text in typed.values()) or not any(f.is_required for f in fields):
        call.answer(answer_from(fields, typed), by=by)
    else:
        call.decline(by=by)


def _read(field: Field) -> str:
    hint = " / ".join(field.options) or {"date": "YYYY-MM-DD", "text": ""}.get(
        field.kind, field.kind
    )
    label = escape_controls(f"{field.label or 'Answer'}{f' ({hint})' if hint else ''}")
    return str(click.prompt(label, default="", show_default=False, err=True))
