"""A model, where it runs, and what it costs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from ipaddress import ip_address
from typing import Any
from urllib.parse import SplitResult, urlsplit

import httpx

from flask_solidloop.errors import ConfigurationError, SolidLoopError, did_you_mean
from flask_solidloop.limits import in_seconds
from flask_solidloop.llm.chat import Usage
from flask_solidloop.llm.dialect import Dialect
from flask_solidloop.llm.dialects import DIALECTS
from flask_solidloop.llm.dialects.cloud import CloudDialect
from flask_solidloop.llm.pricing import ListedModel, Price, cost_at, find_listing
from flask_solidloop.llm.provider_errors import Fault, ProviderError

_LOCAL_DOMAINS = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc", ".ts.net")


class Provider:
    """A model behind an HTTP API.

    Args:
        model: The model's name at that API.
        dialect: "openai", "openai_responses", "anthropic", "gemini", "bedrock", "vertex" or a
            `Dialect`. By default chat completions, and Responses where the model demands that.
        base_url: By default from the dialect's environment variable, or else its vendor's.
        api_key: The key, or a function that returns it. By default from the environment, but never
            for a `base_url` given here.
        stream: Whether to ask for the reply as a stream.
        params: Merged into each request's body, such as `{"temperature": 0}`.
        headers: Sent with each request.
        read_timeout: Seconds of silence after which a request is retried.
        price: By default it is looked up by the model's name.
        context_window: The tokens that the model holds. By default it is looked up.
        transport: An httpx transport, such as one with a client certificate.
    """

    def __init__(
        self,
        model: str,
        *,
        dialect: str | Dialect | None = None,
        base_url: str | None = None,
        api_key: str | Callable[[], str | None] | None = None,
        stream: bool = True,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        read_timeout: float | timedelta | None = 600,
        price: Price | None = None,
        context_window: int | None = None,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise ConfigurationError(f"Provider needs a model's name, not {model!r}.")
        for name, value, kind, wanted in (
            ("stream", stream, bool, "True or False"),
            ("params", params, Mapping | None, "a dict"),
            ("headers", headers, Mapping | None, "a dict"),
            ("price", price, Price | None, "Price(input=..., output=...)"),
            ("transport", transport, httpx.BaseTransport | None, "an httpx.BaseTransport"),
        ):
            if not isinstance(value, kind):
                raise ConfigurationError(f"{name}= takes {wanted}, not {type(value).__name__}.")
        seconds: float | None = in_seconds(read_timeout)
        for name, number in ("read_timeout", seconds), ("context_window", context_window):
            is_number = isinstance(number, int | float) and not isinstance(number, bool)
            if number is not None and not (is_number and 0 < number < math.inf):
                raise ConfigurationError(f"{name}= takes a number above 0 or None, not {number!r}.")
        self.model = model.strip()
        self.dialect = _dialect("openai" if dialect is None else dialect)
        self.stream = stream
        self.params = dict(params or {})
        self.headers = dict(headers or {})
        self.read_timeout = seconds
        self.price = price
        self.context_window = context_window
        self.transport = transport
        self._names_dialect = dialect is not None
        self._base_url = base_url and str(base_url)
        self._api_key = api_key

    def __repr__(self) -> str:
        return f"Provider({self.model!r}, dialect={self.dialect.name!r})"

    @property
    def is_priced(self) -> bool:
        """Whether a price is known, given or looked up, so that turns get a `cost`."""
        return self.price is not None or self._listed_price(self.model) is not None

    @property
    def window(self) -> int | None:
        """The tokens that the model's context holds, if known."""
        if self.context_window is not None:
            return self.context_window
        listing = self._listing(self.model)
        return listing.window if listing else None

    def cost(self, usage: Usage | None, model: str | None = None) -> Decimal | None:
        """The dollars that `usage` costs, or `None` if unknown. `model` is the reply's own."""
        if usage is None:
            return None
        if self.price:
            return cost_at(self.price, usage)
        if usage.billing and usage.billing.cost is not None:
            return usage.billing.cost
        listing = self._listed_price(model or self.model) or self._listed_price(self.model)
        return listing.cost(usage) if listing else None

    def check(self) -> None:
        """Raise `ConfigurationError` if the address is malformed, or a key or setting is missing.

        It uses no network, so it calls no `api_key` function and fetches no cloud's credentials.
        """
        address_of(self)
        has_key = callable(self._api_key) or key_of(
            self, required=self.transport is None and not self.headers
        )
        if isinstance(self.dialect, CloudDialect):
            has_header = any(str(name).lower() == "authorization" for name in self.headers)
            self.dialect.check(signs_in=not (has_key or has_header) and may_sign_in(self))

    def _listing(self, model: str) -> ListedModel | None:
        # A cloud sets the price, also behind a private endpoint or a gateway.
        cloud_url = isinstance(self.dialect, CloudDialect) and self.dialect.base_url
        return find_listing(model, cloud_url or address_of(self).geturl())

    def _listed_price(self, model: str) -> ListedModel | None:
        """The listed price, but none for a local model: it only shares the sold one's name."""
        listing = self._listing(model)
        return listing if listing and listing.is_priced and not is_local(self) else None


def address_of(provider: Provider) -> SplitResult:
    """The base URL, read now from the provider, the environment or the dialect."""
    variable = provider.dialect.base_url_variable
    text = (
        provider._base_url or (variable and os.environ.get(variable)) or provider.dialect.base_url
    )
    with suppress(ValueError):
        address = urlsplit((text or "").strip())
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return address
    # The value is left out, since it may hold a password.
    source = "base_url=" if provider._base_url or not variable else variable
    raise ConfigurationError(
        f"{provider!r} has no valid address. Set {source} to one that starts with http:// or "
        "https://, such as http://localhost:8080/v1."
    )


def key_of(provider: Provider, *, required: bool, is_scripted: bool = False) -> str | None:
    """The API key, read now. If `required`, a missing one raises, but only at the vendor's URL.

    For a scripted model an `api_key` function is not called, since it may fetch a token.
    """
    if is_scripted and callable(provider._api_key):
        return None
    required = required and not isinstance(provider.dialect, CloudDialect)
    variables = () if provider._base_url else provider.dialect.key_variables
    key = _fetched(provider._api_key) if callable(provider._api_key) else provider._api_key
    if not isinstance(key, str | None):
        raise ConfigurationError(f"The api_key of {provider!r} is {type(key).__name__}, not str.")
    if not provider._api_key:
        key = next(filter(None, map(os.environ.get, variables)), None)
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ConfigurationError(
            f"The key of {provider!r} has a line break or a character outside ASCII. Copy it again."
        )
    if required and not key and provider.dialect.key_variables and is_official(provider):
        choices = [f"set {name}" for name in variables[:1]] + ["pass api_key="]
        raise ConfigurationError(f"{provider!r} has no key: {' or '.join(choices)}.")
    return key or None


def _fetched(api_key: Callable[[], str | None]) -> str | None:
    """Call an `api_key` function. Its failure is retried, since it often asks a token service."""
    try:
        return api_key()
    except SolidLoopError:
        raise
    except Exception as error:
        # Its text is left out, since it may quote a secret.
        words = f"The api_key function raised {type(error).__name__}. Call it yourself to see why."
        raise ProviderError(words, Fault.TRANSIENT) from None


def may_sign_in(provider: Provider) -> bool:
    """Whether a cloud's credentials may go to the address.

    Like a key, those from the environment never go to someone else's address given in code.
    """
    dialect = provider.dialect
    return isinstance(dialect, CloudDialect) and (
        dialect.has_own_credentials or not provider._base_url or is_official(provider)
    )


def is_official(provider: Provider) -> bool:
    """Whether requests go to the dialect's own vendor, and not to a gateway or a clone."""
    if isinstance(provider.dialect, CloudDialect):
        return bool(provider.dialect.own_hosts.fullmatch(address_of(provider).hostname or ""))
    return address_of(provider).hostname == urlsplit(provider.dialect.base_url or "").hostname


def is_local(provider: Provider) -> bool:
    """Whether the address is on the host's own machine or network."""
    host = address_of(provider).hostname or ""
    with suppress(ValueError):
        return not ip_address(host).is_global
    return "." not in host or host.endswith(_LOCAL_DOMAINS)


def names_dialect(provider: Provider) -> bool:
    """Whether the host chose the dialect, so that we may not switch to another."""
    return provider._names_dialect


def _dialect(dialect: str | Dialect) -> Dialect:
    if isinstance(dialect, Dialect):
        if not getattr(dialect, "name", None):
            raise ConfigurationError(f'{type(dialect).__name__} needs a name, as in name = "acme".')
        return dialect
    if not isinstance(dialect, str):
        raise ConfigurationError(f"dialect= takes a name or a Dialect instance, not {dialect!r}.")
    if known := DIALECTS.get(dialect.strip().lower().replace("-", "_")):
        return known
    raise ConfigurationError(f"There is no dialect {dialect!r}. {did_you_mean(dialect, DIALECTS)}")
