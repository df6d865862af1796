"""One read-only resource, or a family of them under a URI template."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp.completion import Completer, Completions
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import resource_contents
from flask_solidloop.mcp.signature import Signature

_VARIABLE = re.compile(r"\{(\+?)(\w+)\}")
_LONGEST_URI = 2048


class Resource:
    """In `uri`, `{name}` stands for one segment and `{+name}` for a path, as in RFC 6570."""

    def __init__(
        self,
        function: Callable[..., Any],
        uri: str,
        *,
        name: str | None = None,
        description: str | None = None,
        media_type: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> None:
        self._signature = signature = Signature(function)
        self.completions = Completions(signature, complete)
        self.uri = uri
        self.media_type = media_type
        self._variables = {variable: bool(path) for path, variable in _VARIABLE.findall(uri)}
        required = set(signature.schema.get("required", ()))
        if not required <= self._variables.keys() <= signature.schema["properties"].keys():
            raise ConfigurationError(
                f"The variables of {uri!r} differ from the parameters of {signature.name}. "
                "Write each parameter in the URI as {name}."
            )
        pieces = _VARIABLE.split(uri)
        self._pattern = re.compile(
            re.escape(pieces[0])
            + "".join(
                f"(?P<{variable}>{'.+' if path else '[^/?#]+'}){re.escape(after)}"
                for path, variable, after in zip(*(pieces[n::3] for n in (1, 2, 3)), strict=True)
            )
        )
        self.is_template = bool(self._variables)
        self.listing = {
            "uriTemplate" if self.is_template else "uri": uri,
            "name": name or signature.name,
            "description": description or signature.description,
        } | ({"mimeType": media_type} if media_type else {})

    def match(self, uri: str) -> dict[str, str] | None:
        found = self._pattern.fullmatch(uri) if len(uri) <= _LONGEST_URI else None
        if found is None:
            return None
        arguments = {name: unquote(value) for name, value in found.groupdict().items()}
        # These values often end up in a file's path, so none may climb out of its folder.
        for name, value in arguments.items():
            segments = re.split(r"[/\\]", value)
            if ".." in segments or not segments[0] or (segments[1:] and not self._variables[name]):
                return None
        return arguments

    def read(self, uri: str, arguments: dict[str, str], ctx: CallContext) -> Json | None:
        validated = self._signature.validate(self.completions.with_choices(arguments))
        value = self._signature.call(validated, ctx)
        return None if value is None else resource_contents(uri, value, self.media_type)
