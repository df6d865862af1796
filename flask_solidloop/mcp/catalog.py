"""A toolset's tools, prompts and resources, and the decorators that register them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack, overload

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.completion import Completer
from flask_solidloop.mcp.context import CallContext
from flask_solidloop.mcp.prompt import Prompt
from flask_solidloop.mcp.protocol import Json
from flask_solidloop.mcp.resource import Resource
from flask_solidloop.mcp.tool import Tool, ToolOptions

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Catalog:
    """What a toolset offers. The decorators return their function unchanged."""

    def __init__(
        self,
        name: str,
        *,
        version: str = "0.0.0",
        instructions: str | None = None,
        deferred: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ConfigurationError('A toolset needs a name, as in Toolset("orders").')
        self.name = name
        self.version = str(version)
        self.instructions = instructions
        self.deferred = deferred
        self._tools: dict[str, Tool] = {}
        self._prompts: dict[str, Prompt] = {}
        self._resources: dict[str, Resource] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    @overload
    def tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Offer a function as a tool, as a decorator with or without options.

        Args:
            function: Its type hints and docstring describe it to the model.
            name: What callers call it. By default the function's name.
            description: What it does, for the model. By default the function's docstring.
            input_schema: A JSON Schema to use in place of the one made from the type hints.
            timeout: Seconds that a call in a loop may take; 600 by default.
            requires_approval: `True`, or a function of `(arguments, ctx)`, to have a person approve
                a call first.
            preview: A function of `(arguments, ctx)` that returns what the approver reads. If that
                has changed when the call is to run, it needs approval again.
            key: A function of `(arguments, ctx)` that names the business act, such as "invoice:7".
                Among all loops of a tenant, only one call with a key succeeds.
            if_interrupted: "retry", "report" or "ask": what follows a call whose outcome is
                unknown.
            limits: Each `Limit` that its calls in loops count against.
            atomic: Turn the tool's own commits into savepoints, so that its writes commit with its
                result.
            needs_loop: Do not offer it to outside clients. Set it on a tool that defers.
            read_only: It changes nothing, so it runs beside other calls, and again after an
                interruption.
            idempotent: Running it twice is harmless, so it runs again after an interruption.
            title: A name for people, which MCP clients show.
            destructive: Tells MCP clients that it may delete or overwrite something.
            open_world: Tells MCP clients that it reaches outside systems.
        """

        def register(function: F) -> F:
            tool = Tool(function, **options)
            self._add(self._tools, tool.name, tool)
            return function

        return _decorate(register, function, "tool")

    @overload
    def prompt(
        self,
        function: F,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> F: ...
    @overload
    def prompt(
        self,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> Callable[[F], F]: ...
    def prompt(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        description: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> Any:
        """Offer a function as a prompt, which MCP clients show their user as a command.

        Args:
            function: Returns the opening messages: see `Prompt`.
            name: By default the function's name.
            description: By default the function's docstring.
            complete: By argument, a function of `(typed, arguments, ctx)` that suggests values.
        """

        def register(function: F) -> F:
            prompt = Prompt(function, name=name, description=description, complete=complete)
            self._add(self._prompts, prompt.name, prompt)
            return function

        return _decorate(register, function, "prompt")

    def resource(
        self,
        uri: str,
        *,
        name: str | None = None,
        description: str | None = None,
        media_type: str | None = None,
        complete: Mapping[str, Completer] | None = None,
    ) -> Callable[[F], F]:
        """Offer what the decorated function returns as a resource.

        Args:
            uri: Its address. `{name}` passes one segment to that parameter, `{+name}` a path.
            name: By default the function's name.
            description: By default the function's docstring.
            media_type: The type of what it returns.
            complete: By argument, a function of `(typed, arguments, ctx)` that suggests values.
        """
        if not isinstance(uri, str) or ":" not in uri:
            raise ConfigurationError('A resource needs a URI: @toolset.resource("docs://faq").')

        def register(function: F) -> F:
            resource = Resource(
                function,
                uri,
                name=name,
                description=description,
                media_type=media_type,
                complete=complete,
            )
            self._add(self._resources, uri, resource)
            return function

        return register

    def available_tools(self, ctx: CallContext) -> Iterable[Tool]:
        """The tools that the caller in `ctx` may list and call. Override it to vary them."""
        return list(self._tools.values())

    def find_tool(self, name: str, ctx: CallContext) -> Tool | None:
        """The available tool called `name`, for the caller in `ctx`, or `None`."""
        return next((tool for tool in self.available_tools(ctx) if tool.name == name), None)

    def available_prompts(self, ctx: CallContext) -> Iterable[Prompt]:
        """The prompts that the caller in `ctx` may list and get. Override it to vary them."""
        return list(self._prompts.values())

    def find_prompt(self, name: str, ctx: CallContext) -> Prompt | None:
        """The available prompt called `name`, for the caller in `ctx`, or `None`."""
        return next((prompt for prompt in self.available_prompts(ctx) if prompt.name == name), None)

    def on_initialize(self, params: dict[str, Any], ctx: CallContext) -> str | None:
        """Called when a caller opens a session, with the `params` of its `initialize` request.

        Return the id that tools then see as `ctx.session_id`, or raise `ToolError` to refuse.
        """
        return None

    def result(self, message: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
        """Build the reply that answers `message` with `result`, in its protocol version."""
        if protocol.is_modern(message):
            result = _modern_result(self, message["method"], result)
        return protocol.success(message, result)

    def error(
        self, message: dict[str, Any], code: int, text: str, data: Any = None
    ) -> dict[str, Any]:
        """Build the reply that refuses `message` with a JSON-RPC `code`, `text` and `data`."""
        return protocol.failure(message, code, text, data)

    def _add(self, registry: dict[str, T], key: str, entry: T) -> None:
        if key in registry:
            kind = type(entry).__name__.lower()
            raise ConfigurationError(f"{self.name} already has the {kind} {key!r}. Rename one.")
        registry[key] = entry


def server_info(catalog: Catalog) -> Json:
    return {"name": catalog.name, "version": catalog.version}


def resources_of(catalog: Catalog) -> list[Resource]:
    return list(catalog._resources.values())


def _modern_result(catalog: Catalog, method: str, result: Json) -> Json:
    # A catalogue may differ by caller and by the moment, so nobody may share or keep one.
    cacheable = method.endswith(("/list", "/read", "/discover")) and "resultType" not in result
    caching = {"ttlMs": 0, "cacheScope": "private"} if cacheable else {}
    meta = {protocol.SERVER_INFO_KEY: server_info(catalog), **result.get("_meta", {})}
    return {"resultType": "complete", **caching, **result, "_meta": meta}


def _decorate(register: Callable[[Any], Any], function: Any, decorator: str) -> Any:
    if function is None:
        return register
    if not callable(function):
        raise ConfigurationError(f"Name the option, as in @toolset.{decorator}(name={function!r}).")
    return register(function)
