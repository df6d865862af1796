"""Questions in the sessionless protocol. The call ends, and its client repeats it with the answer.

What the call has to remember goes round through the client, as a signed `requestState`.
"""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from typing import Any

from flask import current_app
from itsdangerous import BadData, URLSafeTimedSerializer
from pydantic.alias_generators import to_snake

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import elicitation, protocol
from flask_solidloop.mcp.catalog import Catalog
from flask_solidloop.mcp.protocol import Code, Json, member
from flask_solidloop.mcp.questions import Asking, Question
from flask_solidloop.mcp.server_errors import McpError
from flask_solidloop.web.mcp_context import OutsideContext, Round

STATE_SECONDS = 86_400


class SignedQuestions:
    def __init__(self, toolset: Catalog, message: Json, bind: Callable[[str], str]) -> None:
        """`bind` makes a digest of a text, the endpoint and the principal."""
        self._toolset, self._message, self._bind = toolset, message, bind
        self._params = member(message, "params")
        self._responses = member(self._params, "inputResponses")
        self.round = Round()
        if (state := self._params.get("requestState")) is not None:
            self.round = self._read(state)
            question = Question(**self.round.question or {})
            self.round.take(member(self._responses, _key(question)))

    def early_answer(self, asking: Asking) -> Json | None:
        """A client that knows a call's first question may send the answer along, with no state."""
        if self.round.question or asking.answers or asking.question.error:
            return None
        return elicitation.answer_in(
            member(self._responses, _key(asking.question)), asking.question
        )

    def ask(self, asking: Asking, ctx: OutsideContext) -> Json:
        request = {"method": elicitation.METHOD, "params": elicitation.params_of(asking.question)}
        state = Round.after(asking, ctx)
        state.progress = None  # The next request has a token of its own.
        result = {
            "resultType": "input_required",
            "inputRequests": {_key(asking.question): request},
            "requestState": self._signer.dumps(protocol.encode(asdict(state)).decode()),
        }
        return self._toolset.result(self._message, result)

    def _read(self, state: object) -> Round:
        try:
            return Round(**protocol.decode(self._signer.loads(str(state), max_age=STATE_SECONDS)))
        except (BadData, ConfigurationError, UnicodeError):
            text = "This requestState has expired, or is not that of this call. Send it without."
            raise McpError(text, Code.INVALID_PARAMS, status=200) from None

    @cached_property
    def _signer(self) -> URLSafeTimedSerializer:
        if not current_app.secret_key:
            raise ConfigurationError("To ask an MCP client a question, set the app's SECRET_KEY.")
        keys: list[Any] = [
            *(current_app.config["SECRET_KEY_FALLBACKS"] or ()),
            current_app.secret_key,
        ]
        call = [self._message["method"], *map(self._params.get, ("name", "uri"))]
        call.append(self._params.get("arguments") or {})
        salt = self._bind("requestState " + json.dumps(call, sort_keys=True, default=str))
        return URLSafeTimedSerializer(keys, salt, signer_kwargs={"digest_method": hashlib.sha256})


def _key(question: Question) -> str:
    """What the request is called: its model's name, as `delivery_slot`."""
    return to_snake(re.sub(r"\W", "", question.schema.get("title", ""))) or elicitation.ANSWER
