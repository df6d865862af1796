"""The lists, each with its filters."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from flask import request

from flask_solidloop.admin import rights, selects
from flask_solidloop.admin.blueprint import pages
from flask_solidloop.admin.listing import (
    Condition,
    Filter,
    among,
    argument,
    by_id,
    one_of,
    page_of,
    row_id,
)
from flask_solidloop.admin.rendering import db, render
from flask_solidloop.admin.selects import LINE, call, event, head, loop, message
from flask_solidloop.engine.api.bulk_actions import VERBS
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.store import typed_subjects
from flask_solidloop.store.models import Action, BulkAction, McpInboundSession, McpSession, McpTool
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.states import (
    CallStatus,
    EventKind,
    LoopStatus,
    MessageStatus,
    Reason,
    Role,
)

SEARCHED = 10_000
"""Characters, from the start of a message."""
MAX_BULK_ACTIONS = 10

_ONLY_THE_START = f"Only the first {SEARCHED:,} characters of a message are searched."


@pages.get("/loops", right="view")
def loops() -> str:
    page = page_of(selects.loops(), loop.id, loop_filters())
    return render("loops.html", page=page, verbs=VERBS, under_way=bulk_actions(unfinished=True))


def loop_filters() -> list[Filter]:
    agents = list(current_runtime().agents)
    return [
        Filter("search", _loop_matches, "title, first message, key or id", note=_ONLY_THE_START),
        Filter("subject", _is_about, "customer:42", is_indexed=True),
        Filter("tenant", lambda name: loop.tenant == name, "its whole name", is_indexed=True),
        by_id("parent", loop.parent_id),
        one_of(loop.status, LoopStatus, is_indexed=True),
        one_of(loop.reason, Reason),
        Filter("agent", lambda name: loop.agent == name, choices=agents, is_indexed=True),
    ]


@pages.get("/actions", right="view")
def actions() -> str:
    action = table_of(Action).c
    filters = [
        Filter("search", lambda text: _has(action.by + " " + action.what, text), "who, or what"),
        by_id("loop", action.loop_id),
    ]
    page = page_of(sa.select(table_of(Action)), action.id, filters)
    return render("actions.html", page=page, verbs=VERBS, bulk=bulk_actions(unfinished=False))


def bulk_actions(*, unfinished: bool) -> Sequence[BulkAction]:
    """The latest that were confirmed."""
    has_begun = BulkAction.due_at.is_not(None) | (
        sa.false() if unfinished else BulkAction.position > 0
    )
    latest = sa.select(BulkAction).where(has_begun, rights.visible(BulkAction))
    return db().scalars(latest.order_by(BulkAction.id.desc()).limit(MAX_BULK_ACTIONS)).all()


@pages.get("/messages", right="view")
def messages() -> str:
    is_one_loop = argument("loop", row_id) is not None
    searched = message.text if is_one_loop else head(message.text, SEARCHED)
    note = "" if is_one_loop else f"{_ONLY_THE_START} Give a loop to search whole messages."
    filters = [
        Filter("search", lambda text: _has(searched, text), "text", note=note),
        by_id("loop", message.loop_id),
        one_of(message.role, Role),
        one_of(message.status, MessageStatus, is_indexed=set(MessageStatus) - {"completed"}),
    ]
    return render("messages.html", page=page_of(selects.messages(LINE), message.id, filters))


@pages.get("/calls", right="view")
def calls() -> str:
    filters = [
        by_id("loop", call.loop_id),
        Filter("function", _is_call_of, "part of its name", is_indexed=True),
        one_of(call.status, CallStatus, is_indexed=True),
    ]
    return render("calls.html", page=page_of(selects.calls(LINE), call.id, filters))


@pages.get("/events", right="debug")
def events() -> str:
    filters = [
        Filter(
            "search",
            lambda text: _has(event.label, text) | _has(event.by, text),
            "model, method, tool or caller",
        ),
        *(
            replace(by_id(name, column), is_indexed=name in ("loop", "client"))
            for name, column in selects.EVENT_LINKS.items()
            if name in ("loop", "client", *request.args)
        ),
        one_of(event.kind, EventKind, is_indexed=[EventKind.INBOUND]),
        Filter("outcome", _has_outcome, choices=("ok", "failed"), is_indexed=["failed"]),
    ]
    return render("events.html", page=page_of(selects.events(), event.id, filters))


@pages.get("/servers", right="debug")
def servers() -> str:
    session = table_of(McpSession).c
    tools = sa.select(sa.func.count()).where(McpTool.session_id == session.id).scalar_subquery()
    columns = session["id", "loop_id", "name", "transport", "protocol_version", "created_at"]
    filters = [
        Filter("search", lambda text: _has(session.name, text), "a server's name"),
        by_id("loop", session.loop_id),
    ]
    rows = sa.select(*columns, tools.label("tools"))
    return render("servers.html", page=page_of(rows, session.id, filters))


@pages.get("/clients", right="debug", all_tenants=True)
def clients() -> str:
    session = table_of(McpInboundSession).c
    columns = session["id", "toolset", "by", "protocol_version", "last_used_at", "ended_at"]
    name = head(session.client_info["name"].astext, LINE)
    rows = sa.select(*columns, name.label("client"))

    def matches(text: str) -> Condition:
        return _has(sa.func.concat_ws(" ", session.toolset, session.by, name), text)

    filters = [Filter("search", matches, "client, toolset or principal")]
    return render("clients.html", page=page_of(rows, session.id, filters))


def _has(column: Any, text: str) -> Condition:
    """A search for all the typed words, in any order and case, with any style of quotation mark.

    A word is also found as JSON escapes it.
    """
    words = re.findall(r"""[^\s'"\u2018-\u201f]+""", text) or [text]
    spellings = (dict.fromkeys([w, w if w.isascii() else json.dumps(w)[1:-1]]) for w in words[:10])
    return sa.and_(
        *(sa.or_(*(column.icontains(each, autoescape=True) for each in word)) for word in spellings)
    )


def _is_call_of(text: str) -> Condition:
    """Hop through the index to find the names with that text, so that no call is scanned."""
    least = sa.select(sa.func.min(call.name).label("name"))
    names = least.cte(recursive=True)
    following = least.where(call.name > names.c.name).scalar_subquery()
    names = names.union_all(sa.select(following).where(names.c.name.is_not(None)))
    return call.name.in_(db().scalars(sa.select(names).where(_has(names.c.name, text))).all())


def _loop_matches(text: str) -> Condition:
    matches = _has(loop.title, text) | _has(selects.opening(SEARCHED), text) | (loop.key == text)
    with suppress(ValueError):
        matches |= loop.id == row_id(text)
    return matches


def _is_about(text: str) -> Condition:
    if bare_key := re.fullmatch(r"#?([^\s:#]+)", text):
        return loop.subject_id == bare_key[1]
    table, key = typed_subjects.split(current_runtime().db, text)
    return (loop.subject_type == table) & (loop.subject_id == key)


def _has_outcome(text: str) -> Condition:
    failed = event.error.is_not(None) | (event.status_code >= 400)
    return failed if among(("ok", "failed"))(text) == "failed" else failed.is_not(True)
