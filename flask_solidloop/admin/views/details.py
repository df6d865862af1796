"""The page of one message, tool call, wire event or MCP client, and what can be downloaded."""

from collections.abc import Sequence
from mimetypes import guess_extension
from typing import Any

import sqlalchemy as sa
from flask import Response, abort, url_for

from flask_solidloop.admin import curl, rights, selects, transcript
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.rendering import PICTURES, db, download, found, gone, render
from flask_solidloop.admin.selects import WHOLE
from flask_solidloop.content import attachments_of
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.store.models import Event, McpInboundSession, Message, ToolCall, attachments

MAX_EVENTS = 20


@pages.get(f"/messages/<{ID}:message_id>", right="view")
def message(message_id: int) -> str:
    rows = db().execute(selects.messages(WHOLE).where(selects.message.id == message_id)).all()
    (entry,) = transcript.entries(rows) or gone(Message, message_id)
    events = latest_events(loop=entry.message.loop_id, message=message_id)
    return render("message.html", entry=entry, events=events)


@pages.get(f"/messages/<{ID}:message_id>/<any(text, reasoning):part>", right="view")
def message_part(message_id: int, part: str) -> Response:
    return download(getattr(found(Message, message_id), part), f"message-{message_id}-{part}.txt")


@pages.get(f"/messages/<{ID}:message_id>/attachments/<{ID}:index>", right="view")
def attachment(message_id: int, index: int) -> Response:
    stored = sa.select(*selects.message["loop_id", "parts"]).filter_by(id=message_id)
    loop_id, parts = db().execute(stored).first() or gone(Message, message_id)
    wanted = [part for part in parts or () if not isinstance(part, str)][index : index + 1]
    if not wanted:
        abort(404, "The message has no such attachment.")
    (file,) = attachments_of(attachments.load(db().connection(), loop_id, wanted))
    data, media_type = file.data, file.media_type
    if media_type in PICTURES:
        return Response(data, mimetype=media_type)
    return download(data, f"message-{message_id}-{index}{guess_extension(media_type) or ''}")


@pages.get(f"/calls/<{ID}:call_id>", right="view")
def call(call_id: int) -> str:
    of_call = selects.call
    rows = selects.calls(WHOLE).where(of_call.id == call_id)
    rows = rows.add_columns(*of_call["call_id", "idempotency_key", "decided_at", "finished_at"])
    rows = rows.add_columns(selects.head(of_call.raw_arguments, WHOLE).label("raw_arguments"))
    row = db().execute(rows).first() or gone(ToolCall, call_id)
    events = latest_events(loop=row.loop_id, call=call_id)
    return render("call.html", this=row, events=events)


@pages.get(f"/calls/<{ID}:call_id>/arguments", right="view")
def call_arguments(call_id: int) -> Response:
    row = found(ToolCall, call_id)
    filled = db().scalar(sa.select(selects.call.filled_arguments).filter_by(id=call_id))
    is_as_written = row.edited_arguments is None and filled is None
    text = row.raw_arguments if is_as_written else as_text(row.arguments)
    return download(text, f"call-{call_id}-arguments.json")


@pages.get(f"/calls/<{ID}:call_id>/<any(preview, earlier_preview):part>", right="view")
def call_preview(call_id: int, part: str) -> Response:
    return download(getattr(found(ToolCall, call_id), part) or "", f"call-{call_id}-{part}.txt")


@pages.get(f"/events/<{ID}:event_id>", right="debug")
def event(event_id: int) -> str:
    row = found(Event, event_id)
    bodies = {"request": row.request, "response": row.response}
    command = curl.command(row, bodies["request"])
    return render("event.html", this=row, bodies=bodies, curl=command, longest=WHOLE)


@pages.get(f"/events/<{ID}:event_id>/request", right="debug")
def event_request(event_id: int) -> Response:
    row = found(Event, event_id)
    return download(row.request, curl.body_file(row))


@pages.get(f"/events/<{ID}:event_id>/response", right="debug")
def event_response(event_id: int) -> Response:
    return download(found(Event, event_id).response, f"event-{event_id}-response.txt")


@pages.get(f"/clients/<{ID}:client_id>", right="debug", all_tenants=True)
def client(client_id: int) -> str:
    row = found(McpInboundSession, client_id)
    return render("client.html", this=row, events=latest_events(client=client_id))


def latest_events(**links: Any) -> tuple[Sequence[Any], str | None]:
    """The newest events with these `EVENT_LINKS`, and the address of the older ones, if any.

    The first link must have an index.
    """
    if not rights.may(".events"):
        return [], None
    rows = selects.events().where(*(selects.EVENT_LINKS[name] == links[name] for name in links))
    found = db().execute(rows.order_by((selects.event.id + 0).desc()).limit(MAX_EVENTS + 1)).all()
    shown = found[:MAX_EVENTS]
    return shown, url_for(".events", before=shown[-1].id, **links) if found[MAX_EVENTS:] else None
