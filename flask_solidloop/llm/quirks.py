"""What a loop has learned about each of its providers, as lines of text in `loop.quirks`.

A loop's provider and its fallbacks share that list, so each line begins with the model it is about.
"""

from collections.abc import Iterable

from flask_solidloop.llm.provider import Provider, address_of


def origin_of(provider: Provider) -> str:
    """The dialect and the host, which decide who can read a turn's native blocks."""
    return f"{provider.dialect.name} {address_of(provider).netloc.rpartition('@')[2]}"


def scoped(provider: Provider, quirk: str) -> str:
    return f"{origin_of(provider)} {provider.model}: {quirk}"


def quirks_of(provider: Provider, lines: Iterable[str]) -> frozenset[str]:
    """The lines about this provider, without the prefix that names it."""
    scope = scoped(provider, "")
    return frozenset(line.removeprefix(scope) for line in lines if line.startswith(scope))
