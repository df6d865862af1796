"""What tokens cost and how many fit: from a `Price`, or from the genai-prices tables."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import Usage


@dataclass(frozen=True, kw_only=True)
class Price:
    """What a model costs, in dollars per million tokens.

    Args:
        input: For the prompt.
        output: For the completion.
        cached: For prompt tokens read from the cache. By default as `input`.
        cache_write: For prompt tokens written to the cache. By default as `input`.
    """

    input: Decimal | float | str
    output: Decimal | float | str
    cached: Decimal | float | str | None = None
    cache_write: Decimal | float | str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            with suppress(InvalidOperation):
                if value is field.default or 0 <= Decimal(str(value)) < Decimal("Infinity"):
                    continue
            raise ConfigurationError(
                f"Price({field.name}={value!r}) needs dollars per million tokens, such as 2.5."
            )


def cost_at(price: Price, usage: Usage) -> Decimal:
    usage = _consistent(usage)
    items = [
        (usage.prompt - usage.cached - usage.cache_write, price.input),
        (usage.cached, price.input if price.cached is None else price.cached),
        (usage.cache_write, price.input if price.cache_write is None else price.cache_write),
        (usage.completion, price.output),
    ]
    return sum((tokens * Decimal(str(rate)) for tokens, rate in items), Decimal()) / 1_000_000


@dataclass(frozen=True)
class ListedModel:
    """A model's entry in genai-prices, whose rates may depend on the prompt's size or the hour."""

    seller: str
    model: str
    window: int | None
    is_priced: bool
    """Some entries have no price for tokens, which does not mean that they are free."""

    def cost(self, usage: Usage) -> Decimal:
        import genai_prices

        usage = _consistent(usage)
        tokens = genai_prices.Usage(
            input_tokens=usage.prompt,
            output_tokens=usage.completion,
            cache_read_tokens=usage.cached,
            cache_write_tokens=usage.cache_write,
        )
        return genai_prices.calc_price(tokens, self.model, provider_id=self.seller).total_price


def price_tables() -> Any:
    """Import genai-prices on first use. It takes 0.3 s, which web processes need not spend."""
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot()


@lru_cache(maxsize=1024)
def find_listing(model: str, base_url: str) -> ListedModel | None:
    """The price of whoever runs `base_url`. For an unknown gateway, that of the model's maker."""
    tables = price_tables()
    if model.startswith("arn:"):  # The ARN of a model or a profile at Bedrock ends in its id.
        model = model.rpartition("/")[2]
    try:
        seller = tables.find_provider(None, None, base_url)
    except LookupError:
        seller = None
    try:
        seller, entry = tables.find_provider_model(
            model.removeprefix("models/"), seller, None, None
        )
    except LookupError:
        return None
    prices = entry.get_prices(datetime.now(UTC))
    is_priced = all(getattr(prices, key, None) is not None for key in ("input_mtok", "output_mtok"))
    return ListedModel(seller.id, model.removeprefix("models/"), entry.context_window, is_priced)


def _consistent(usage: Usage) -> Usage:
    """Correct a usage that reports more cached tokens than the prompt had, as some providers do."""
    cached = min(usage.cached, usage.prompt)
    written = min(usage.cache_write, usage.prompt - cached)
    return Usage(usage.prompt, usage.completion, cached, written)
