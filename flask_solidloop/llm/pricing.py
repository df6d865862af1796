"""What tokens cost and how many fit: from a `Price`, or from the genai-prices tables."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from functools import lru_cache
from typing import Any

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import Usage
from flask_solidloop.llm.dialect import JSON


@dataclass(frozen=True, kw_only=True)
class Price:
    """What a model costs, in dollars per million tokens.

    Args:
        input: For the prompt.
        output: For the completion.
        cached: For prompt tokens read from the cache. By default as `input`.
        cache_write: For prompt tokens written to the cache. By default as `input`.
        searches: Dollars per thousand web searches that the provider runs.
    """

    input: Decimal | float | str
    output: Decimal | float | str
    cached: Decimal | float | str | None = None
    cache_write: Decimal | float | str | None = None
    searches: Decimal | float | str | None = None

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
        (1000 * usage.billing.web_searches if usage.billing else 0, price.searches or 0),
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
        usage = _consistent(usage)
        totals = {
            "input_tokens": usage.prompt,
            "output_tokens": usage.completion,
            "cache_read_tokens": usage.cached,
            "cache_write_tokens": usage.cache_write,
        }
        if not (billing := usage.billing):
            return self._price(totals, {})
        totals |= {"web_searches": billing.web_searches, "storage_searches": billing.file_searches}
        cost = self._detailed_price(totals, billing.api, billing.report, billing.options)
        if billing.image_model and (artist := find_listing(billing.image_model[0], "")):
            used = billing.image_model[1]
            totals = {key: used.get(key) or 0 for key in ("input_tokens", "output_tokens")}
            cost += artist._detailed_price(totals, ("openai", "images"), {"usage": used}, {})
        return cost

    def _detailed_price(
        self, totals: JSON, api: tuple[str, str], report: JSON, options: JSON
    ) -> Decimal:
        """The report also has what is priced apart: one-hour cache writes, images and audio."""
        reader = price_tables().find_provider(None, api[0], None)
        try:
            details = vars(reader.extract_usage(report, api_flavor=api[1])[1])
            return self._price(details | totals, options)
        except ValueError:  # It lacks a part, or its parts do not add up to its totals.
            return self._price(totals, options)

    def _price(self, units: JSON, options: JSON) -> Decimal:
        import genai_prices

        used = genai_prices.Usage(**units)
        priced = genai_prices.calc_price(
            used, self.model, provider_id=self.seller, price_context=options
        )
        return priced.total_price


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
    return replace(usage, cached=cached, cache_write=written)
