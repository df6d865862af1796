"""The one check that contacts models. It runs only with `doctor --online`."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy

import httpx

from flask_solidloop.agent import NoLoop
from flask_solidloop.cli.checks.finding import Finding, Status, fault, ok, warning
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ChatMessage, ModelRequest, ToolSpec
from flask_solidloop.llm.model_list import shutdown_date
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import Fault, ModelNotFound, ProviderError
from flask_solidloop.llm.reasoning_check import ask

READ_SECONDS = 60

_TOOL = ToolSpec(
    "get_weather",
    "Get the weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
_QUESTION = "What is the weather in Paris?"
_NEW_MODEL = "Give its Provider a current model."


def providers(runtime: Runtime) -> Iterator[Finding]:
    seen: list[dict[str, object]] = []
    for name, agent in runtime.agents.items():
        try:
            instance = agent()
            own: list[Provider] = [setting(instance, "provider"), *setting(instance, "fallbacks")]
        except NoLoop:
            yield Finding(Status.SKIPPED, f"{name}'s providers depend on its loop.")
            continue
        except Exception as error:
            yield fault(f"{name}'s providers cannot be read.", f"Fix what raised {error!r}.")
            continue
        for provider in own:
            if vars(provider) not in seen:
                seen.append(vars(provider))
                yield from _examine(
                    f"{provider.model} ({name})", provider, runtime.transport_of(name)
                )


def _examine(
    label: str, provider: Provider, transport: httpx.BaseTransport | None
) -> Iterator[Finding]:
    provider = copy(provider)
    provider.read_timeout = min(provider.read_timeout or READ_SECONDS, READ_SECONDS)
    request = ModelRequest(
        messages=[ChatMessage("user", _QUESTION)],
        tools=[_TOOL],
        params=provider.params,
        headers=provider.headers,
    )
    try:
        reply = ask(provider, request, transport)
    except ModelNotFound as error:
        yield fault(f"{label}: {error}", _NEW_MODEL)
        return
    except (ProviderError, ConfigurationError) as error:
        is_transient = isinstance(error, ProviderError) and error.fault is Fault.TRANSIENT
        fix = "Try again, and check the provider's status." if is_transient else "Fix its Provider."
        yield fault(f"{label}: {error}", fix)
        return
    if reply.tool_calls:
        yield ok(f"{label} called a tool.")
    else:
        yield warning(
            f"{label} answered, but did not call the tool that it was offered.",
            "Check that the model takes tools, and that the server's chat template shows them.",
        )
    with suppress(httpx.HTTPError):  # Many gateways list no models.
        if transport is None and (date := shutdown_date(provider)):
            yield warning(f"{label} will be shut down on {date}.", _NEW_MODEL)
