"""A model's Markdown as HTML that can run nothing and fetch nothing."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token
from markupsafe import Markup, escape

_DEEPEST = 20


class _TooManyTokens(Exception):
    pass


class _BoundedTokens(list[Token]):
    """Stops the parser at `most` tokens. It pads short table rows, so a few bytes can make many."""

    def __init__(self, most: int) -> None:
        self._most = most

    def append(self, token: Token) -> None:
        if len(self) >= self._most:
            raise _TooManyTokens
        super().append(token)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """A relative link stays text too: it could pass for one of the page's own."""
        return url.lower().startswith(("https://", "http://", "mailto:"))


def _image(renderer: Any, tokens: Sequence[Token], index: int, *_: Any) -> str:
    """Render an image without fetching it, which would leak what the model put in its URL."""
    return str(escape(f"![{tokens[index].content}]({tokens[index].attrs['src']})"))


def _link(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> Any:
    link = tokens[index].attrs
    link.update(rel="noopener noreferrer nofollow", target="_blank", title=link["href"])
    return renderer.renderToken(tokens, index, *rest)


def _cell(renderer: Any, tokens: Sequence[Token], index: int, *rest: Any) -> Any:
    """Render a table cell without a style attribute, which the Content-Security-Policy forbids."""
    if style := tokens[index].attrs.pop("style", None):
        tokens[index].attrs["class"] = str(style).removeprefix("text-align:")
    return renderer.renderToken(tokens, index, *rest)


_parser = _Parser("js-default", {"html": False, "breaks": True, "maxNesting": _DEEPEST})
_parser.disable("reference")  # A link's definition would not be shown.
for _name, _rule in {
    "image": _image,
    "link_open": _link,
    "th_open": _cell,
    "td_open": _cell,
}.items():
    _parser.add_render_rule(_name, _rule)


def markdown(text: str) -> Markup:
    """Text that nests too deeply, or would grow out of proportion, is shown as it was written."""
    state = StateCore(text, _parser, {})
    state.tokens = tokens = _BoundedTokens(200 + 2 * len(text))
    with suppress(_TooManyTokens):
        _parser.core.process(state)
        if all(token.level < _DEEPEST - 1 for token in tokens):  # Or the parser dropped the rest.
            return Markup(_parser.renderer.render(tokens, _parser.options, {}))
    return Markup('<div class="plain">{}</div>').format(text)
