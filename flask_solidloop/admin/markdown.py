"""A model's Markdown as HTML that can run nothing and fetch nothing."""

from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

_DEEPEST = 20


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """A relative link stays text too: it could pass for one of the admin's own."""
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
    tokens = _parser.parse(text)
    if any(token.level >= _DEEPEST - 1 for token in tokens):  # The parser has dropped the rest.
        return Markup('<div class="plain">{}</div>').format(text)
    return Markup(_parser.renderer.render(tokens, _parser.options, {}))
