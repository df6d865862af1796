"""Passes a reply's text on as it arrives, measuring it on the way."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal, TypeAlias

from flask_solidloop.content import storable
from flask_solidloop.llm.chat import Reply
from flask_solidloop.llm.incoming import MAX_REPLY_BYTES, ReplyTooLarge
from flask_solidloop.llm.think_tags import ThinkSplitter

Listener: TypeAlias = Callable[[Literal["content", "reasoning"], str], object]


class TextForwarder:
    """The `on_text` that a dialect is given. It times the text, and cleans it for the listener."""

    def __init__(self, listener: Listener | None) -> None:
        self.first_at: float | None = None
        self.pieces = 0
        self.listener_error: Exception | None = None
        self._listener = listener
        self._size = 0
        self._half_pair = ""
        self._splitter = ThinkSplitter()

    def __call__(self, kind: Literal["content", "reasoning", "arguments"], text: str) -> None:
        if not text:
            return
        self.first_at = self.first_at or time.perf_counter()
        self.pieces += 1
        self._size += _utf8_size(text)
        if self._size > MAX_REPLY_BYTES:
            raise ReplyTooLarge(MAX_REPLY_BYTES)
        if kind == "arguments" or self._listener is None:
            return
        text, self._half_pair = self._half_pair + text, ""
        if "\ud800" <= text[-1] <= "\udbff":
            # The other half of this character comes with the next delta.
            text, self._half_pair = text[:-1], text[-1]
        pieces = self._splitter.feed(text) if kind == "content" else [(kind, text)]
        try:
            for piece_kind, piece in pieces:
                if piece:
                    self._listener(piece_kind, storable(piece))
        except Exception as error:
            self.listener_error = error
            raise


def check_size(reply: Reply) -> None:
    """Apply the limit to the whole reply, since a stream may bring parts that had no deltas."""
    texts = [reply.content, reply.reasoning, reply.refusal or ""]
    texts += (call.name + call.arguments for call in reply.tool_calls)
    if sum(map(_utf8_size, texts)) > MAX_REPLY_BYTES:
        raise ReplyTooLarge(MAX_REPLY_BYTES)


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
