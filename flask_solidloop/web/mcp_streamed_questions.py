"""Questions in a legacy session. The call's response stays open, and the answer is another request.

That request may reach any process, and runs the tool again. What it has to tell the client goes
into a row, which the open response reads.
"""

import logging
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import asdict
from threading import Lock
from typing import Self
from uuid import uuid4
from weakref import WeakSet
from wsgiref.types import WSGIEnvironment

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.mcp import elicitation, protocol
from flask_solidloop.mcp.protocol import Code, Json
from flask_solidloop.mcp.questions import Asking, CannotAsk
from flask_solidloop.mcp.results import error_result
from flask_solidloop.store.queries import inbound_calls
from flask_solidloop.web import wsgi_server
from flask_solidloop.web.early_events import LONGEST_STALL, event
from flask_solidloop.web.mcp_context import OutsideContext, Round

logger = logging.getLogger("flask_solidloop")

LONGEST_WAIT = 600
POLL_SECONDS = 0.25
PROGRESS_INTERVAL = 0.1
USUAL_THREADS = 4
"""Of a server that does not tell."""

_streams, _streams_lock = WeakSet[object](), Lock()


class StreamedQuestions:
    def __init__(self, db: Session, session_id: int, call: Json, environ: WSGIEnvironment) -> None:
        self.call, self.round = call, Round()
        self.has_asked = self.is_resumed = False
        self._db, self._session_id, self._environ = db, session_id, environ
        self._engine = db.get_bind().engine.execution_options(isolation_level="AUTOCOMMIT")
        self._id, self._next_progress = uuid4(), 0.0

    @classmethod
    def resume(cls, db: Session, session_id: int, reply: Json) -> Self | None:
        """The call that this reply answers. `None` if it is not waiting for that any more."""
        self = cls(db, session_id, {}, {})
        with self._engine.connect() as connection:  # No lock may outlast this, into the tool.
            row = inbound_calls.take(connection, session_id, reply["id"], LONGEST_WAIT)
        if row is None:
            return None
        self._id, self.call, self.is_resumed = row.id, protocol.decode(row.message), True
        self.round = Round(**protocol.decode(row.round))
        result = protocol.member(reply, "result")
        self.round.take(result if result.get("action") == "accept" else {"action": "cancel"})
        return self

    def ask(self, asking: Asking, ctx: OutsideContext) -> Json:
        request = protocol.request(elicitation.METHOD, elicitation.params_of(asking.question))
        if not self.is_resumed:
            self._take_thread()
        self.has_asked = True
        seconds = LONGEST_WAIT if asking.timeout is None else min(asking.timeout, LONGEST_WAIT)
        columns = {"asked": request["id"], "round": _text(asdict(Round.after(asking, ctx)))}
        if not self.is_resumed:
            call = {"session_id": self._session_id, "message": _text(self.call)}
            inbound_calls.add(self._db.connection(), self._id, _text(self.call["id"]), **call)
        inbound_calls.await_answer(self._db.connection(), self._id, seconds, **columns)
        return request

    def post(self, message: bytes) -> None:
        """Have the open response send this, once the request's transaction commits."""
        inbound_calls.post(self._db.connection(), self._id, message.decode())

    def post_progress(self, message: bytes) -> None:
        if (now := time.monotonic()) >= self._next_progress:
            self._next_progress = now + PROGRESS_INTERVAL
            with suppress(sa.exc.SQLAlchemyError), self._engine.connect() as connection:
                inbound_calls.post(connection, self._id, message.decode())

    def events(self, question: bytes) -> Generator[bytes, None, None]:
        """The open response's body. It holds no connection between two looks."""
        yield event(question)
        sent = 0
        while self in _streams and not wsgi_server.drop_if_stalled(self._environ, LONGEST_STALL):
            time.sleep(POLL_SECONDS)
            with self._engine.connect() as connection:
                row = inbound_calls.read(connection, self._id, sent)
            if row is None:  # It was cancelled, or its session was deleted.
                return self.close()
            messages, sent = [each.encode() for each in row.outbox], sent + len(row.outbox)
            has_reply = bool(messages) and "method" not in protocol.decode(messages[-1])
            if row.has_expired and not has_reply:
                messages += map(protocol.encode, self._giving_up(row.asked))
            if has_reply or row.has_expired:
                self.close()
            # Or a comment, since only a write shows that the client has gone.
            yield b"".join(map(event, messages)) or b":\n\n"
        return None

    def close(self) -> None:
        """End the wait, so that a late answer runs nothing."""
        if self in _streams:
            _streams.discard(self)
            with suppress(sa.exc.SQLAlchemyError), self._engine.connect() as connection:
                inbound_calls.delete(connection, id=self._id)

    def _giving_up(self, asked: str | None) -> list[Json]:
        why = "The user did not answer in time." if asked else "The call's outcome is unknown."
        reply = protocol.failure(self.call, Code.SERVER_ERROR, why)
        if self.call["method"] == "tools/call":
            reply = protocol.success(self.call, error_result(why))
        cancel = protocol.notification("notifications/cancelled", requestId=asked)
        return [cancel, reply] if asked else [reply]

    def _take_thread(self) -> None:
        """Open responses get half of a process's threads, since their answers need some too."""
        with _streams_lock:
            if len(_streams) < (wsgi_server.thread_count(self._environ) or USUAL_THREADS) // 2:
                return _streams.add(self)
        logger.warning(
            "No thread is free to wait for an MCP client's answer. Give the server more."
        )
        raise CannotAsk("This tool has to ask the user, and the server is too busy to wait.")


def _text(value: object) -> str:
    return protocol.encode(value).decode()
