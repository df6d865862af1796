"""One prompt: a function that writes the opening messages of a conversation."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from flask_solidloop.mcp.completion import Completer, Completions
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.results import content_blocks
from flask_solidloop.mcp.serialization import is_collection
from flask_solidloop.mcp.signature import Signature


class Prompt:
    """A function that writes a conversation's opening, as `@toolset.prompt` registers it.

    Args:
        function: Returns content, which the user says, or a list of such content and of `{"role":
            "assistant", "content": ...}`.
        name: By default the function's name.
        description: By default the function's docstring.
        complete: By argument, a function of `(typed, arguments, ctx)` that suggests values.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> None:
        self._signature = signature = Signature(function)
        self._completions = Completions(signature, complete)
        self.name = name or signature.name
        self.description = description or signature.description
        arguments = [
            {"name": key, "required": key in signature.schema.get("required", ())}
            | ({"description": schema["description"]} if "description" in schema else {})
            for key, schema in signature.schema["properties"].items()
        ]
        self._listing = {"name": self.name, "description": self.description, "arguments": arguments}

    def __repr__(self) -> str:
        return f"<Prompt {self.name}>"


def prompt_listing(prompt: Prompt) -> Json:
    """The prompt's entry in the result of `prompts/list`."""
    return prompt._listing


def completions_of(prompt: Prompt) -> Completions:
    return prompt._completions


def render_prompt(prompt: Prompt, arguments: Any, ctx: CallContext) -> Json:
    """Call the function, and return the result of `prompts/get`."""
    arguments = prompt._completions.with_choices(arguments)
    written = prompt._signature.call(prompt._signature.validate(arguments), ctx)
    messages = []
    for item in written if is_collection(written) else [written]:
        match item:
            case {"role": "user" | "assistant" as role, "content": content}:
                parts = content if isinstance(content, list | tuple) else [content]
            case {"role": role}:
                raise ValueError(
                    f"A message of {prompt.name} has the role {role!r}. "
                    'Give it "content", and the role "user" or "assistant".'
                )
            case _:
                role, parts = "user", [item]
        messages += [{"role": role, "content": b} for p in parts for b in content_blocks(p)]
    return {"description": prompt.description, "messages": messages}
