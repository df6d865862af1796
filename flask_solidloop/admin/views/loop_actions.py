"""What a person can do to a loop."""

from uuid import uuid4

from flask import abort, url_for
from flask.typing import ResponseReturnValue

from flask_solidloop.admin import forms
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.rendering import done, found, record, render
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import InvalidTransition, did_you_mean
from flask_solidloop.store import typed_subjects
from flask_solidloop.store.models import Loop, Message

_PAST = {"pause": "paused", "stop": "stopped", "freeze": "froze", "unfreeze": "unfroze"}


# A new loop may be about any of the host's rows, and its tools act for that row.
@pages.get("/loops/new", right="control", all_tenants=True)
def new_loop() -> str:
    return render(
        "new_loop.html", agents=list(current_runtime().agents), key=f"admin-{uuid4().hex}"
    )


@pages.post("/loops", right="control", all_tenants=True)
def start() -> ResponseReturnValue:
    runtime, name = current_runtime(), forms.typed("agent")
    if name not in runtime.agents:
        abort(400, f"There is no agent {name!r:.100}. {did_you_mean(name[:100], runtime.agents)}")
    subject, state = forms.typed("subject").strip(), forms.typed("state").strip()
    with forms.checking():
        loop = runtime.agents[name].start(
            forms.typed("content"),
            subject=typed_subjects.find(runtime.db, subject) if subject else None,
            key=forms.typed("key") or None,
            title=forms.typed("title").strip() or None,
            state=forms.json_object(state, "The state") if state else None,
        )
    record(loop.id, "started it")
    return done(url_for(".loop", loop_id=loop.id), leave=True)


@pages.post(f"/loops/<{ID}:loop_id>/<any(pause, stop, freeze, unfreeze):verb>", right="control")
def control(loop_id: int, verb: str) -> ResponseReturnValue:
    getattr(found(Loop, loop_id), verb)()
    record(loop_id, f"{_PAST[verb]} it")
    return done(url_for(".loop", loop_id=loop_id))


@pages.post(f"/loops/<{ID}:loop_id>/resume", right="control")
def resume(loop_id: int) -> ResponseReturnValue:
    found(Loop, loop_id).resume(budget=(budget := forms.budget()))
    record(loop_id, "resumed it with a new budget" if budget else "resumed it")
    return done(url_for(".loop", loop_id=loop_id))


@pages.post(f"/loops/<{ID}:loop_id>/messages", right="control")
def send(loop_id: int) -> ResponseReturnValue:
    with forms.checking():
        message = found(Loop, loop_id).send(forms.typed("content"))
    record(loop_id, f"sent message #{message.id}")
    return done(url_for(".loop", loop_id=loop_id))


@pages.post(f"/messages/<{ID}:message_id>/cancel", right="control")
def cancel(message_id: int) -> ResponseReturnValue:
    message = found(Message, message_id)
    if not message.cancel():
        raise InvalidTransition("It is too late: the message has been delivered.")
    record(message.loop_id, f"cancelled message #{message_id}")
    return done(url_for(".loop", loop_id=message.loop_id))


@pages.post(f"/messages/<{ID}:message_id>/fork", right="control")
def fork(message_id: int) -> ResponseReturnValue:
    message = found(Message, message_id)
    with forms.checking():
        copy = found(Loop, message.loop_id).fork(message)
    record(message.loop_id, f"forked it as #{copy.id}")
    record(copy.id, f"forked it from #{message.loop_id}")
    return done(url_for(".loop", loop_id=copy.id), leave=True)
