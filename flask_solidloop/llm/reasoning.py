"""Decides how each past turn's reasoning goes back to the model, and counts what does."""

from __future__ import annotations

import re

from flask_solidloop.content import attachments_of, text_of
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ChatMessage, ModelRequest, is_paused
from flask_solidloop.llm.dialect import JSON, Dialect
from flask_solidloop.llm.provider_tools import as_plain_text
from flask_solidloop.llm.think_tags import GAP

STRATEGIES = frozenset({"echo", "anthropic_signed", "gemini_signed", "xml", "xml!"})
"""Any other strategy is the name of a key."""

_STALE = "stale_reasoning_through "
_REFUSES_SIGNATURE = re.compile(
    r"signature|encrypted.content|thinking\W{1,3}blocks?|type 'reasoning'|'reasoning' item"
    # Or another part that only the provider can read: its own tools' calls, results and citations.
    r"|srvtoolu_|server_tool_use|encrypted_index|container.{0,40}expired|item with id",
    re.I,
)


class ReasoningReplay:
    """Prepares past reasoning for one request. Call `replay` on each assistant turn in order."""

    def __init__(self, dialect: Dialect, request: ModelRequest) -> None:
        strategies = request.reasoning_strategies
        if isinstance(strategies, str):
            raise ConfigurationError(f"reasoning_strategies is a list. Write [{strategies!r}].")
        request.reasoning_strategies = ["echo"] if strategies is None else list(strategies)
        self._strategies = request.reasoning_strategies
        self._dialect = dialect
        self._request = request
        self._stale = _stale_turns(request)
        self._last_carried: str | None = None
        self._messages = self._chars = self._inline_chars = 0

    def replay(self, message: ChatMessage, own: bool) -> tuple[str, JSON | None]:
        """A turn's text and `native`, as they are to be sent. `own`: this provider wrote it."""
        text, reasoning = text_of(message.content), message.reasoning
        text = "" if text.isspace() else text
        native = message.native if own and message.native else {}
        has_extras = (
            message.provider_calls or message.citations or not isinstance(message.content, str)
        )
        if not native and not reasoning and not has_extras:
            return text, None

        blocks, came_in_tags = None, False
        if own and is_paused(message):
            blocks = native.get("blocks")
        elif text or message.tool_calls or attachments_of(message.content):
            came_in_tags = GAP in native and "echo" in self._strategies
            stored = None if native.get("turn") in self._stale else native.get("blocks")
            blocks = self._dialect.carry(stored, reasoning, self._request)
        # Its own provider needs no notes, unless blocks that it wrote are left out.
        is_complete = own and (blocks or not native.get("blocks")) and (text or blocks)
        if has_extras and not is_complete:
            text = as_plain_text(message)
        inline = bool(reasoning) and (
            came_in_tags or "xml!" in self._strategies or ("xml" in self._strategies and not blocks)
        )
        if blocks:
            self._chars += len(reasoning)
            self._last_carried = native.get("turn", self._last_carried)
        if inline:
            self._chars += len(reasoning)
            self._inline_chars += len(reasoning)
            gap = native.get(GAP, "\n")
            text = f"<think>{reasoning}</think>{gap}{text}"
        self._messages += bool(blocks or inline)
        return text, {**native, "blocks": blocks}

    def carried(self) -> dict[str, int]:
        return {
            "messages": self._messages,
            "chars": self._chars,
            "inline_chars": self._inline_chars,
            "tokens_est": -(-self._chars // 4),
        }

    def learn(self, refusal: str) -> str | None:
        """A signature holds only for the prompt before it. Later turns will be signed anew."""
        if self._last_carried and _REFUSES_SIGNATURE.search(refusal):
            return _STALE + self._last_carried
        return None


def _stale_turns(request: ModelRequest) -> set[str]:
    """The turns up to the last one whose signature was refused."""
    marks = {quirk.removeprefix(_STALE) for quirk in request.quirks if quirk.startswith(_STALE)}
    if not marks:
        return set()
    turns = [m.native["turn"] for m in request.messages if m.native and "turn" in m.native]
    last = max((position for position, turn in enumerate(turns) if turn in marks), default=-1)
    return set(turns[: last + 1])
