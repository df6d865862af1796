"""Finds the attachment that a provider refuses, and sends a note in its place from then on."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile

from flask_solidloop.content import (
    Attachment,
    Document,
    Image,
    Part,
    attachments_of,
    digest_of,
)
from flask_solidloop.llm.chat import ModelRequest

_QUIRK = "omit_attachments"
_MOST_SINGLE_TRIES = 8


class Omissions:
    """The attachments to leave out of a request, which a loop stores among its quirks.

    Each such quirk is a numbered attempt that lists attachments. Only the last applies.
    """

    def __init__(self, request: ModelRequest) -> None:
        self._messages = request.messages
        attempts = [quirk.split()[1:] for quirk in request.quirks if quirk.startswith(_QUIRK)]
        attempts.sort(key=lambda attempt: int(attempt[0]))
        self._tried = [set(), *(set(attempt[1:]) for attempt in attempts)]
        self._omitted = self._tried[-1]

    def applied_to(self, part: Image | Document) -> Part:
        if not self._omitted or _key(part) not in self._omitted:
            return part
        name = f" {part.name!r}" if isinstance(part, Document) and part.name else ""
        return (
            f"[A file{name} ({part.media_type}) was attached here. The model's provider refused "
            "it, so you cannot see it. Say so if it matters.]"
        )

    def after_refusal(self) -> str | None:
        """A refusal seldom says which file it means, so the newest are left out one by one."""
        unanswered = takewhile(lambda message: message.role != "assistant", self._messages[::-1])
        new = [_key(part) for message in unanswered for part in attachments_of(message.content)]
        every = self._attachments()
        settled = self._omitted - set(new)
        candidates = [
            *([key] for key in new[:_MOST_SINGLE_TRIES]),
            new,
            [_key(part) for part in every if isinstance(part, Document)],
            [_key(part) for part in every if isinstance(part, Image)],
            map(_key, every),
        ]
        return self._first_untried(settled.union(keys) for keys in candidates)

    def after_oversize(self, body_bytes: int) -> str | None:
        """If files make up most of the body, the largest go, until half of their bytes have."""
        sent = [part for part in self._attachments() if _key(part) not in self._omitted]
        total = sum(len(part.base64) for part in sent)
        if total < body_bytes / 2:
            return None
        omitted, saved = set(self._omitted), 0
        for part in sorted(sent, key=lambda part: -len(part.data)):
            if saved < total / 2:
                omitted.add(_key(part))
                saved += len(part.base64)
        return self._quirk(omitted)

    def _attachments(self) -> list[Image | Document]:
        return [part for message in self._messages for part in attachments_of(message.content)]

    def _first_untried(self, candidates: Iterable[set[str]]) -> str | None:
        return next((self._quirk(keys) for keys in candidates if keys not in self._tried), None)

    def _quirk(self, keys: set[str]) -> str:
        return " ".join([_QUIRK, str(len(self._tried)), *sorted(keys)])


def is_omission_quirk(line: str) -> bool:
    return f": {_QUIRK} " in line


def _key(part: Attachment) -> str:
    return digest_of(part)[:12]
