"""What a server sends during a loop's call: its progress, and its questions for the user.

No thread waits for a person. A question ends the call, which is sent again from its start once the
answer is there. So no state of the server's has to outlast the wait.
"""

import os
from collections.abc import Callable
from typing import Any

from flask_solidloop.content import storable
from flask_solidloop.mcp import elicitation, protocol
from flask_solidloop.mcp.configured_server import ConfiguredServer
from flask_solidloop.mcp.context import CallContext, dispatch_state
from flask_solidloop.mcp.defaults import with_schema_defaults
from flask_solidloop.mcp.protocol import Code, Json, member
from flask_solidloop.mcp.questions import LONGEST_QUESTION, Asking, Question

_DECLINED = {"action": "decline"}


class CallListener:
    def __init__(self, server: ConfiguredServer, ctx: CallContext) -> None:
        self._server, self._ctx = server, ctx
        self._answers = None if server.questions is False else dispatch_state(ctx).answers
        self._asked = 0
        self.progress_token = os.urandom(12).hex()
        self.asking: Asking | None = None
        """The question that a legacy server was told to give up, since it has no answer yet."""
        self.redact: Callable[[Json], Json] = lambda message: message

    @property
    def can_ask(self) -> bool:
        return self._answers is not None

    @property
    def takes_requests(self) -> bool:
        """Whether a legacy server may ask. Only the host can say that its call may be repeated."""
        return self.can_ask and self._server.questions is True

    def hear(self, message: Json) -> Json | None:
        """Take a server's request or notification. Returns our reply, if we have one."""
        params = member(message, "params")
        if message["method"] == "notifications/progress":
            if params.get("progressToken") == self.progress_token:
                text, total = self.redact(params).get("message"), _number(params.get("total"))
                done = None if total is None else _number(params.get("progress"))
                self._ctx.progress(text if isinstance(text, str) else "", done=done, total=total)
        elif message["method"] == elicitation.METHOD and self.takes_requests:
            try:
                if not self.asking:
                    return protocol.success(message, self.response_to(self.redact(params)))
            except Asking as asking:
                self.asking = asking
            # Not the action "cancel", after which a tool would go on as if the user had said no.
            why = "The user is being asked. The call will be sent again with the answer."
            return protocol.failure(message, Code.SERVER_ERROR, why)
        return None

    def response_to(self, params: Json) -> Json:
        """The result of an elicitation. Raises `Asking` if the user has yet to answer it."""
        if self._answers is None or params.get("mode", "form") != "form":
            return _DECLINED
        try:
            schema = elicitation.flat_schema({"properties": {}} | member(params, "requestedSchema"))
        except (ValueError, TypeError):
            return _DECLINED
        # The user must be able to tell who is asking.
        message = storable(f"{self._server.name}: {params.get('message')}"[:LONGEST_QUESTION])
        index, self._asked = self._asked, self._asked + 1
        if index >= len(self._answers) or (given := self._answers[index])["message"] != message:
            raise Asking(Question(message, schema), self._answers[:index], None)
        if "unanswered" in given:
            return _DECLINED
        return {"action": "accept", "content": with_schema_defaults(given["value"], schema)}


def _number(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None
