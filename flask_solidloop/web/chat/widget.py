"""`solidloop_chat`, the template function that puts a chat on a page."""

import json
from collections.abc import Mapping

from flask import request
from markupsafe import Markup

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.web.chat.words import WORDS

_HTML = Markup(
    '<solidloop-chat url="{url}" chat="{chat}" nonce="{nonce}" words="{words}"></solidloop-chat>'
    '<script type="module" src="{url}/widget/chat.js" nonce="{nonce}"></script>'
)


def solidloop_chat(
    url: str, *, chat: str = "", words: Mapping[str, object] | None = None, nonce: str = ""
) -> Markup:
    """The widget for the blueprint at that `url_prefix`."""
    for name in (words or {}).keys() - WORDS.keys():
        raise ConfigurationError(f"The chat has no word {name!r}. {did_you_mean(name, WORDS)}")
    if request and url.startswith("/"):
        url = request.script_root + url
    chosen = json.dumps(WORDS | dict(words or {}), default=str, ensure_ascii=False)
    return _HTML.format(url=url.rstrip("/"), chat=chat, nonce=nonce, words=chosen)
