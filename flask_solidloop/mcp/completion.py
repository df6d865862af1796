"""Suggests values for an argument of a prompt, or a variable of a resource's URI."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from itertools import islice
from typing import Any, TypeAlias

from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.event_loop import awaited
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import as_text
from flask_solidloop.mcp.schema_walk import Path, rewrite, types_of
from flask_solidloop.mcp.signature import Signature, accepts

Completer: TypeAlias = Callable[[str, dict[str, Any], CallContext], Any]
"""Takes the text so far, the other arguments and the context. Returns the values to suggest."""

MAX_VALUES = 100
"""The protocol's limit."""


class Completions:
    def __init__(self, signature: Signature, own: Mapping[str, Completer] | None) -> None:
        self._choices, self._own = _choices_in(signature.schema), dict(own or {})
        for name, function in self._own.items():
            if name not in (known := signature.schema["properties"]):
                raise ConfigurationError(
                    f"{signature.name} has no argument {name!r} to complete. "
                    f"{did_you_mean(name, known)}"
                )
            if not accepts(function, "typed", "arguments", "ctx"):
                raise ConfigurationError(
                    f"What completes {name!r} must be a function of (typed, arguments, ctx)."
                )

    def suggest(self, name: str, typed: str, others: Json, ctx: CallContext) -> Json:
        """The result of `completion/complete`."""
        found: Iterable[Any]
        if name in self._own:
            found = awaited(self._own[name](typed, others, ctx)) or ()
        else:
            part = typed.strip().casefold()
            matches = [text for text in self._choices.get(name, ()) if part in text.casefold()]
            found = sorted(matches, key=lambda text: not text.casefold().startswith(part))
        first = islice([found] if isinstance(found, str) else found, MAX_VALUES + 1)
        values = [as_text(each.value if isinstance(each, Enum) else each) for each in first]
        has_more = len(values) > MAX_VALUES
        total = {} if has_more else {"total": len(values)}
        return {"completion": {"values": values[:MAX_VALUES], "hasMore": has_more, **total}}

    def with_choices(self, arguments: Any) -> Any:
        """These arguments come as text, so "1" has to stand for the 1 of a `Literal` or an enum."""
        if not isinstance(arguments, dict):
            return arguments
        return {
            name: self._choices.get(name, {}).get(value, value) if isinstance(value, str) else value
            for name, value in arguments.items()
        }


def _choices_in(root: Json) -> dict[str | int, Json]:
    """By argument and by text: the values of a `Literal`, an enum or a `bool`, also in a union."""
    found: dict[str | int, Json] = {}

    def collect(value: Any, schemas: list[Json], path: Path) -> Any:
        for schema in schemas if path else ():
            usual = [True, False] if "boolean" in types_of([schema]) else []
            listed = [schema["const"]] if "const" in schema else schema.get("enum", usual)
            found.setdefault(path[0], {}).update((as_text(v), v) for v in listed if v is not None)
        return value

    rewrite(dict.fromkeys(root["properties"]), root, collect)
    return found
