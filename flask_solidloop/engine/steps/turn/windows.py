"""The context windows that a loop has learned from overflows. They are kept among its quirks."""

from collections.abc import Iterable

from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.quirks import quirks_of, scoped

_WINDOW = "window "


def learned(quirks: Iterable[str], provider: Provider) -> int | None:
    """The most tokens that this provider has been seen to take."""
    lines = [line for line in quirks if f": {_WINDOW}" in line]
    sizes = [quirk.removeprefix(_WINDOW) for quirk in quirks_of(provider, lines)] if lines else []
    return min(map(int, sizes), default=None)


def with_window(quirks: list[str], provider: Provider, tokens: int | None) -> list[str]:
    """The quirks with this as the provider's learned window. `None` forgets it."""
    prefix = scoped(provider, _WINDOW)
    others = [line for line in quirks if not line.startswith(prefix)]
    return [*others, f"{prefix}{tokens}"] if tokens else others


def without_any(quirks: list[str]) -> list[str]:
    return [line for line in quirks if f": {_WINDOW}" not in line]
