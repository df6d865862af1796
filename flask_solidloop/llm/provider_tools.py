"""What a provider ran and cited, in a form that people and other providers' models can read."""

from typing import Any

from flask_solidloop.content import Document, Image, attachments_of, text_of
from flask_solidloop.llm.arguments import as_text
from flask_solidloop.llm.chat import ChatMessage

LONGEST_TEXT = 10_000
"""Of a `ProviderCall`'s input or output. The provider's own blocks keep the whole."""

# Ids, encrypted copies and markup, which mean nothing to a reader.
_OPAQUE = frozenset(
    [
        *("id", "tool_use_id", "call_id", "container_id", "caller", "type", "execution"),
        *("encrypted_content", "encrypted_stdout", "thoughtSignature", "search_suggestions"),
    ]
)


def readable(value: Any) -> str:
    """A block's JSON without its opaque and empty fields, cut to `LONGEST_TEXT`."""
    kept = _without_opaque(value)
    text = "" if kept in (None, {}, []) else kept if isinstance(kept, str) else as_text(kept)
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"


def as_plain_text(turn: ChatMessage) -> str:
    """An assistant's text, with notes in place of what only its own provider can read back."""
    notes = [
        f"[Provider tool {call.name}: {call.input} -> {call.output or 'no result shown'}]"
        for call in turn.provider_calls
    ]
    made = [f"[Made a file: {_name(part)}]" for part in attachments_of(turn.content)]
    sources = dict.fromkeys(" ".join(filter(None, [c.title, c.url])) for c in turn.citations)
    cited = [f"[Source: {source}]" for source in sources if source]
    return "\n".join(filter(None, [*notes, text_of(turn.content), *made, *cited]))


def _name(part: Image | Document) -> str:
    return (isinstance(part, Document) and part.name) or part.media_type


def _without_opaque(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_opaque(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "base64":
        return value.get("media_type")
    kept = {key: item for key, item in value.items() if key not in _OPAQUE}
    return {key: _without_opaque(item) for key, item in kept.items() if item not in (None, "", [])}
