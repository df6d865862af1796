"""The inbox of calls that need a person, the decisions about them, and answers to questions."""

import re

import sqlalchemy as sa
from flask import abort, request, url_for
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import forms, rights, selects
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.listing import PAGE, argument, row_id
from flask_solidloop.admin.rendering import db, done, found, record, render, visitor
from flask_solidloop.admin.selects import call, loop
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.mcp.question_form import answer_from, fields_of
from flask_solidloop.store.models import ToolCall
from flask_solidloop.store.queries import loops
from flask_solidloop.store.states import CallStatus

NEED_A_PERSON = (CallStatus.AWAITING_APPROVAL, CallStatus.INTERRUPTED)
NEEDS_A_PERSON = call.status.in_(NEED_A_PERSON)
ASKS_THE_USER = call.status == CallStatus.AWAITING_ANSWER
MAX_CARDS = 200
"""With the decided ones, which stay until the page is loaded again."""

_WORDS = {
    "approve": "approved {}",
    "reject": "rejected {}",
    "complete": "settled {} as a success",
    "fail": "settled {} as a failure",
    "retry": "ran {} again",
    "answer": "answered the question of {}",
    "decline": "declined the question of {}",
}


@pages.get("/approvals", right="view")
def approvals() -> str:
    """List the calls that need a person, oldest first. Cards in `shown` keep their places."""
    shown = [int(each) for each in re.findall(r"\d{1,18}", request.args.get("shown", ""))][
        :MAX_CARDS
    ]
    rows = selects.calls(selects.EXCERPT).join(loops.table, loop.id == call.loop_id)
    rows = rows.where(rights.visible(loops.table))
    rows = rows.add_columns(*selects.loops().selected_columns["agent", "title"])
    rows = rows.add_columns(*loop["subject_type", "subject_id"], loop.status.label("loop_status"))
    kept = sorted(db().execute(rows.where(call.id.in_(shown))), key=lambda row: shown.index(row.id))

    room = min(PAGE - sum(row.status in NEED_A_PERSON for row in kept), MAX_CARDS - len(kept))
    after = argument("after", row_id)
    rows = rows.where(NEEDS_A_PERSON, call.id > (after or 0), call.id.not_in(shown))
    # Left a choice, the planner may walk all ids to find these few.
    new = db().execute(rows.order_by(call.id + 0).limit(max(room, 0) + 1)).all()
    cards = [*kept, *new[: max(room, 0)]]
    refresh = url_for(".approvals", after=after, shown=",".join(str(row.id) for row in cards))
    blockers = selects.loops().where(selects.blocks_its_parent(), rights.visible(loops.table))
    return render(
        "approvals.html",
        calls=cards,
        has_more=len(cards) < len(kept) + len(new),
        refresh=refresh,
        questions=db().scalar(
            sa.select(selects.count_up_to(999, ASKS_THE_USER, rights.visible(ToolCall)))
        ),
        blockers=db().execute(blockers.order_by(loop.id).limit(PAGE)).all(),
    )


@pages.post(
    f"/calls/<{ID}:call_id>/<any(approve, reject, complete, fail, retry):verb>", right="approve"
)
def decide(call_id: int, verb: str) -> ResponseReturnValue:
    tool_call, by, text = found(ToolCall, call_id), visitor(), forms.typed("text").strip()
    if verb in ("complete", "fail") and not text:
        abort(400, "Write what the model is to be told.")
    edit = forms.typed("arguments") if "arguments" in request.form else None
    _require_as_seen(tool_call)
    with forms.checking():
        if verb == "approve":
            arguments = None if edit is None else forms.json_object(edit, "The arguments")
            tool_call.approve(by=by, arguments=arguments)
        elif verb == "retry":
            tool_call.retry(by=by)
        else:
            getattr(tool_call, verb)(text, by=by)
    name = "the held answer" if tool_call.is_answer else tool_call.name[:100]
    record(tool_call.loop_id, _WORDS[verb].format(f"{name} #{call_id}"))
    return done(url_for(".call", call_id=call_id))


# It speaks for the user, as a message does.
@pages.post(f"/calls/<{ID}:call_id>/<any(answer, decline):verb>", right="control")
def answer(call_id: int, verb: str) -> ResponseReturnValue:
    tool_call = found(ToolCall, call_id)
    question = tool_call.question
    _require_as_seen(tool_call)
    if question is None:
        raise InvalidTransition("Nothing was done. The call asks no question now.")
    with forms.checking():
        if verb == "answer":
            fields = fields_of(question.schema)
            typed = {each.name: forms.typed(f"field.{i}") for i, each in enumerate(fields)}
            tool_call.answer(answer_from(fields, typed), by=visitor())
        else:
            tool_call.decline(by=visitor())
    record(tool_call.loop_id, _WORDS[verb].format(f"{tool_call.name[:100]} #{call_id}"))
    return done(url_for(".call", call_id=call_id))


def _require_as_seen(tool_call: ToolCall) -> None:
    """Refuses a decision about a card that is out of date. The lock keeps the call as it is now."""
    if "version" not in request.form:
        return
    loops.lock_lineage(db().connection(), tool_call.loop_id)
    now = db().execute(selects.calls(1).where(call.id == tool_call.id)).first()
    if now is None or now.version == request.form["version"]:
        return
    if request.form["version"].startswith(f"{now.status}-{now.attempts}-"):
        shown = (
            "question has" if now.question else "preview has" if now.preview else "arguments have"
        )
        is_same = request.form["version"].split("-")[2] == now.version.split("-")[2]
        what = "The user's unread messages have changed" if is_same else f"Its {shown} changed"
        what = "The user has written since" if is_same and now.messages_since else what
    else:
        what = f"The call is {now.status.replace('_', ' ')} by now"
        what += f", decided by {now.decided_by}" if now.decided_by else ""
    raise InvalidTransition(f"Nothing was done. {what}. Look at it again.")
