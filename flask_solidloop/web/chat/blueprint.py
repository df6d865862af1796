"""The routes of an agent's chats."""

import re
import time
from io import BytesIO
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from flask import Blueprint, Response, abort, request, send_file, send_from_directory, url_for
from flask.typing import ResponseReturnValue
from psycopg.errors import SerializationFailure

from flask_solidloop import exact_json
from flask_solidloop.content import Image, attachments_of, storable
from flask_solidloop.engine.api import chats
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.engine.streaming.follow import read_updates
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.store.models import Loop, Message
from flask_solidloop.store.queries.chats import FROM_CHAT, of_subject, with_titles
from flask_solidloop.store.queries.progress import LARGE_PAGE
from flask_solidloop.store.states import Role
from flask_solidloop.web.chat import apply_post, guard, posted, stream
from flask_solidloop.web.chat.accounts import Accounts
from flask_solidloop.web.chat.options import ChatOptions
from flask_solidloop.web.chat.transcript import Transcript, state_of
from flask_solidloop.web.markdown import markdown
from flask_solidloop.web.viewer_limits import ViewerLimits

T = TypeVar("T")

MAX_ATTEMPTS = 5
CHATS_IN_A_PAGE = 30
EXCHANGES_IN_A_PAGE = 50
LONGEST_MARKDOWN = 50_000
"""A longer answer is shown as it was written."""


def chat_blueprint(options: ChatOptions) -> Blueprint:
    blueprint = Blueprint("chat_" + re.sub(r"\W", "_", options.agent.name), __name__)
    blueprint.add_url_rule("/widget/<filename>", "widget", _widget_file)
    guard.add_handlers(blueprint, options)
    number = f"int(max={2**62})"
    for method, rule, view in [
        ("GET", "/chats", ChatRequest.list_chats),
        ("POST", "/chat", ChatRequest.post),
        ("GET", "/chat/<chat_id>", ChatRequest.history),
        ("DELETE", "/chat/<chat_id>", ChatRequest.delete),
        ("GET", "/chat/<chat_id>/stream", ChatRequest.resume),
        ("POST", "/chat/<chat_id>/stop", ChatRequest.stop),
        ("GET", f"/chat/<chat_id>/files/<{number}:message_id>/<{number}:index>", ChatRequest.file),
    ]:

        def serve(*, _view: Any = view, **view_args: Any) -> Any:
            return _serve(_view, options, view_args)

        blueprint.add_url_rule(rule, view.__name__, serve, methods=[method])
    return blueprint


def _serve(view: Any, options: ChatOptions, view_args: dict[str, Any]) -> Any:
    """Under REPEATABLE READ, a request starts over if a worker changes the chat meanwhile."""
    for _ in range(MAX_ATTEMPTS):
        try:
            return view(ChatRequest(options, view_args))
        except sa.exc.OperationalError as error:
            if not isinstance(error.orig, SerializationFailure):
                raise
            current_runtime().db.session.rollback()
    raise chats.Refused("outdated")


def _widget_file(filename: str, **view_args: Any) -> Response:
    return send_from_directory(Path(__file__).parent / "static", filename, max_age=0)


class ChatRequest:
    """One request of a customer who has been admitted. Its public methods are the views."""

    def __init__(self, options: ChatOptions, view_args: dict[str, Any]) -> None:
        self._subject = guard.subject_of_request(options)
        self._options, self._args, self._runtime = options, view_args, current_runtime()
        self._session = self._runtime.db.session
        self._chats = of_subject(options.agent.name, self._subject)
        self._accounts = Accounts(self._subject)

    def list_chats(self) -> ResponseReturnValue:
        rows = with_titles(self._chats, with_hosts=self._options.shows_hosts_messages)
        rows = rows.where(Loop.id < (_number("before") or 2**62))
        found = self._session.execute(rows.limit(CHATS_IN_A_PAGE + 1)).all()
        listed = [
            {"id": loop.key, "title": title or "", "updatedAt": loop.updated_at.isoformat()}
            | state_of(loop)
            for loop, title in found[:CHATS_IN_A_PAGE]
        ]
        before = found[-2][0].id if found[CHATS_IN_A_PAGE:] else None
        return {"chats": listed, "before": before, "uploads": self._options.uploads}

    def post(self) -> ResponseReturnValue:
        runtime, options = self._runtime, self._options
        post = posted.read(options.uploads)
        self._args["chat_id"], is_users = post.chat_id, post.message["role"] == "user"
        if is_users:
            loop = apply_post.post_message(
                runtime, options, self._subject, self._find(), post, self._url()
            )
        elif (loop := self._own()).frozen:
            raise chats.Refused("closed")
        else:
            apply_post.post_decisions(runtime, options, self._subject, loop, post.message)
        transcript = self._transcript(loop)
        self._session.commit()
        if request.accept_mimetypes.best == "application/json":
            return {"id": post.chat_id}, 202
        return stream.respond(
            transcript, _found(transcript.read(2)), None if is_users else post.message
        )

    def history(self) -> ResponseReturnValue:
        loop, before, began = self._own(), _number("before"), time.thread_time()
        details: dict[str, Any] = {"id": loop.key, "isClosed": loop.frozen}
        transcript = self._transcript(loop)
        self._session.rollback()  # So that this request never holds two connections.
        count = min(_number("limit") or EXCHANGES_IN_A_PAGE, EXCHANGES_IN_A_PAGE)
        page = _found(transcript.read(count, before))
        is_at_work = page.standing.status.is_live and not before
        updates = (
            read_updates(self._runtime, transcript.viewer(page), LARGE_PAGE) if is_at_work else ()
        )
        details |= {"progress": transcript.note(updates), **page.state}
        details["before"] = page.exchanges[0].asked.position if page.has_earlier else None
        details["messages"] = list(transcript.ui_messages(page))
        if "widget" in request.args:
            _add_html(details["messages"])
            limits = ViewerLimits.of(self._runtime, request.environ)
            details["pollAfter"] = limits.poll_delay(time.thread_time() - began)
        return Response(exact_json.dumps(details), mimetype="application/json")

    def resume(self) -> ResponseReturnValue:
        """Even an answer that has ended is sent, since the client may have only half of it."""
        if (loop := self._find()) is None:
            return "", 204
        transcript = self._transcript(loop)
        self._session.rollback()
        page = _found(transcript.read(2))
        status = page.standing.status
        if not (status.is_live or status == "failed" or page.exchanges[-1].steps):
            return "", 204
        return stream.respond(transcript, page)

    def stop(self) -> ResponseReturnValue:
        chats.stop(self._runtime, self._own())
        self._session.commit()
        return "", 204

    def delete(self) -> ResponseReturnValue:
        chats.delete(self._runtime, self._own())
        self._session.commit()
        return "", 204

    def file(self) -> ResponseReturnValue:
        which = sa.select(Message).filter_by(loop_id=self._own().id, id=self._args["message_id"])
        message = self._session.scalar(which.where(~Message.hidden | Message.due_at.is_not(None)))
        files = attachments_of(message.content) if message and self._may_see(message) else []
        file = _found(next(iter(files[self._args["index"] :]), None))
        is_picture = isinstance(file, Image) and "svg" not in file.media_type
        name = re.sub(r"[\x00-\x1f]", " ", getattr(file, "name", None) or "file")
        response = send_file(BytesIO(file.data), file.media_type, not is_picture, name)
        response.headers["Content-Security-Policy"] = "sandbox; default-src 'none'"
        response.headers["Cache-Control"] = "private, max-age=300"
        return response

    def _may_see(self, message: Message) -> bool:
        include = self._options.include
        if message.role is Role.USER:
            return bool(message.meta.get(FROM_CHAT)) or ("user" in include and not message.due_at)
        is_shown = bool(include & {"text", "answers"}) and not message.is_withheld
        return message.role is Role.ASSISTANT and is_shown

    def _find(self) -> Loop | None:
        loop: Loop | None = self._session.scalar(
            self._chats.where(Loop.key == storable(self._args["chat_id"]))
        )
        return loop

    def _own(self) -> Loop:
        return _found(self._find())

    def _url(self) -> str:
        return url_for(".history", **self._args, _external=bool(self._options.allowed_origins))

    def _transcript(self, loop: Loop) -> Transcript:
        return Transcript(self._runtime, self._options, loop.id, self._url(), self._accounts)


def _add_html(messages: list[Json]) -> None:
    for message in (each for each in messages if each["role"] == "assistant"):
        for part in message["parts"]:
            if part["type"] == "text" and len(part["text"]) <= LONGEST_MARKDOWN:
                part["html"] = markdown(part["text"])


def _found(thing: T | None) -> T:
    return abort(404, "There is no such chat.") if thing is None else thing


def _number(name: str) -> int | None:
    given = request.args.get(name)
    if given is not None and not re.fullmatch(r"[0-9]{1,18}", given):
        abort(400, f"{name} takes a whole number.")
    return None if given is None else int(given)
