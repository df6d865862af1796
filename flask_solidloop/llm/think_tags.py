"""Separates the `<think>…</think>` with which some models begin their text from the answer."""

import re
from collections.abc import Iterator
from typing import Literal

from flask_solidloop.llm.chat import Reply

Piece = tuple[Literal["content", "reasoning"], str]

GAP = "think_gap"
"""The key in `native` for the white space after the tags. It marks reasoning that came in them."""

_OPEN, _CLOSE = "<think>", "</think>"
_TAGGED = re.compile(r"\s*<think>(.*?)(?:</think>|\Z)(\s*)", re.S)
# Some chat templates write the opening tag into the prompt, so the reply has only the closing one.
_LONE_CLOSE = re.compile(r"\n</think>(\n\s*)")


def move_to_reasoning(reply: Reply) -> None:
    text = reply.content
    if match := _TAGGED.match(text):
        thought, gap = match.groups()
    elif match := _LONE_CLOSE.search(text):
        thought, gap = text[: match.start() + 1], match[1]
        if _OPEN in thought or "```" in thought:
            return
    else:
        return
    if not reply.reasoning:
        reply.native = {**(reply.native or {}), GAP: gap}
    reply.reasoning += thought
    reply.content = text[match.end() :]


class ThinkSplitter:
    """Does the same to a stream, in which a tag may be split over several deltas."""

    def __init__(self) -> None:
        self._state: Literal["start", "thinking", "gap", "answer"] = "start"
        self._pending = ""
        self._blanks: list[str] = []
        """The white space at the start, which is dropped if a tag follows."""

    def feed(self, text: str) -> Iterator[Piece]:
        text, self._pending = self._pending + text, ""
        if self._state == "start":
            start = text.lstrip()
            if start.startswith(_OPEN):
                self._state, text = "thinking", start.removeprefix(_OPEN)
            elif _OPEN.startswith(start):
                self._blanks.append(text.removesuffix(start))
                self._pending = start
                return
            else:
                self._state, text = "answer", "".join([*self._blanks, text])
        if self._state == "thinking":
            thought, closed, text = text.partition(_CLOSE)
            if closed:
                self._state = "gap"
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._pending = thought[:at], thought[at:]
            yield "reasoning", thought
        if self._state == "gap" and (text := text.lstrip()):
            self._state = "answer"
        yield "content", text
