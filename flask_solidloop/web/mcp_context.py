"""The `CallContext` of an outside caller, and what is kept of its call between two questions."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from flask_solidloop.mcp import elicitation, protocol
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.questions import Asking, Question

ASKING_METHODS = ("tools/call", "prompts/get", "resources/read")
LONGEST_PROGRESS = 500


@dataclass(slots=True)
class Round:
    """A call that has asked. It runs again from the top, with one more answer."""

    idempotency_key: str | None = None
    answers: list[Json] = field(default_factory=list)
    question: Json | None = None
    deadline: float | None = None
    progress: float | None = None

    @classmethod
    def after(cls, asking: Asking, ctx: "OutsideContext") -> Self:
        deadline = None if asking.timeout is None else time.time() + asking.timeout
        question = asdict(asking.question)
        return cls(ctx.idempotency_key, asking.answers, question, deadline, ctx.last_progress)

    def take(self, result: Json) -> None:
        """Add the client's result to the answers. If it is none, the question is asked again."""
        if self.question and (given := elicitation.answer_in(result, Question(**self.question))):
            if self.deadline is not None and self.deadline < time.time():
                given = {
                    "message": given["message"],
                    "unanswered": "The user did not answer in time.",
                }
            self.answers.append(given)


class OutsideContext(CallContext):
    def __init__(
        self, message: Json, send: Callable[[bytes], object] | None, **identity: Any
    ) -> None:
        """`send` takes a notification to the client, if there is a way to it."""
        super().__init__(**identity)
        self._token = protocol.meta_of(message).get("progressToken")
        self._send = send if protocol.is_id(self._token) else None
        self.last_progress: float | None = None

    def progress(
        self, message: str, *, done: float | None = None, total: float | None = None
    ) -> None:
        if self._send is None:
            return
        last = -1 if self.last_progress is None else self.last_progress
        amounts: Json = {"progress": math.floor(last) + 1}
        if done is not None and math.isfinite(done):
            # The protocol wants each to be more than the one before.
            amounts = {"progress": max(float(done), math.nextafter(last, math.inf))}
            amounts |= {"total": float(total)} if total is not None and math.isfinite(total) else {}
        self.last_progress, text = amounts["progress"], str(message)[:LONGEST_PROGRESS]
        notification = protocol.notification(
            "notifications/progress", progressToken=self._token, message=text, **amounts
        )
        self._send(protocol.encode(notification))
