"""The inbox of calls that need a person, and the decisions about them."""

from flask import abort, request, url_for
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import forms, selects
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.listing import PAGE, argument, row_id
from flask_solidloop.admin.responses import db, done, found, render, visitor
from flask_solidloop.admin.selects import call, loop
from flask_solidloop.store import loops
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.states import CallStatus

NEEDS_A_PERSON = call.status.in_([CallStatus.AWAITING_APPROVAL, CallStatus.INTERRUPTED])


@pages.get("/approvals")
def approvals() -> str:
    """The oldest first, so that a new call never slides under a pointer that is about to click."""
    rows = selects.calls(selects.EXCERPT).join(loops.table, loop.id == call.loop_id)
    rows = rows.add_columns(*selects.loops().selected_columns["agent", "title"])
    rows = rows.add_columns(*loop["subject_type", "subject_id"], loop.status.label("loop_status"))
    rows = rows.where(NEEDS_A_PERSON, call.id > (argument("after", row_id) or 0))
    # Left a choice, the planner may walk all ids to find these few.
    waiting = db().execute(rows.order_by(call.id + 0).limit(PAGE + 1)).all()
    return render("approvals.html", calls=waiting[:PAGE], has_more=len(waiting) > PAGE)


@pages.post(f"/calls/<{ID}:call_id>/<any(approve, reject, complete, fail, retry):verb>")
def decide(call_id: int, verb: str) -> ResponseReturnValue:
    tool_call, by, text = found(ToolCall, call_id), visitor(), forms.typed("text").strip()
    if verb in ("complete", "fail") and not text:
        abort(400, "Write what the model is to be told.")
    with forms.checking():
        if verb == "approve":
            is_edited = "arguments" in request.form
            edit = (
                forms.json_object(forms.typed("arguments"), "The arguments") if is_edited else None
            )
            tool_call.approve(by=by, arguments=edit)
        elif verb == "retry":
            tool_call.retry(by=by)
        else:
            getattr(tool_call, verb)(text, by=by)
    return done(url_for(".call", call_id=call_id))
