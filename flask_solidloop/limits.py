"""The limits that an agent sets on its loops."""

from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import Decimal
from math import isfinite
from typing import Any, Literal

from flask_solidloop.errors import ConfigurationError

FURTHEST = timedelta(days=36_525)
"""The longest span of time that anything is scheduled for, or kept for."""
LARGEST_JSON = 10_000_000
"""The most characters in a loop's state, written as JSON."""
HIGHEST_PRIORITY = 999_999_999
LONGEST_WINDOW = timedelta(days=31)
LONGEST_LIMIT_KEY = 500


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a loop and its children may spend before it pauses. `None` is no limit.

    Args:
        tokens: Prompt and completion tokens together.
        cost: Dollars. The model must have a known price.
        seconds: Time spent in turns and tools, not in waiting.
    """

    tokens: int | None = None
    cost: Decimal | float | None = None
    seconds: float | timedelta | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seconds", in_seconds(self.seconds))
        for name, value in vars(self).items():
            check_amount(f"Budget's {name}", value, optional=True)


@dataclass(frozen=True, kw_only=True)
class Compaction:
    """Summarise the history once the prompt has `at_tokens`, but for the last `keep_tokens`.

    By default that is at 80% of the model's window, and a fifth of that is kept.
    """

    at_tokens: int | None = None
    keep_tokens: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_amount(f"Compaction's {name}", value, optional=True)
        if self.at_tokens is not None and (self.keep_tokens or 0) >= self.at_tokens:
            raise ConfigurationError("Compaction's keep_tokens must be less than its at_tokens.")


@dataclass(frozen=True)
class Limit:
    """A cap that all loops and workers with its key share. A step that is over it waits.

    Args:
        key: Names what is shared, such as "anthropic" or f"spend:{tenant}".
        concurrent: Requests or calls under way at once.
        requests: Requests or calls in each `per`.
        tokens: Prompt and completion tokens in each `per`.
        cost: Dollars in each `per`. The model must have a known price.
        per: Any span of so many seconds, or a calendar "day" or "month" in UTC.
    """

    key: str
    _: KW_ONLY
    concurrent: int | None = None
    requests: int | None = None
    tokens: int | None = None
    cost: Decimal | float | None = None
    per: float | timedelta | Literal["day", "month"] | None = None

    def __post_init__(self) -> None:
        key, per = self.key, in_seconds(self.per)
        if not (isinstance(key, str) and key.isprintable() and 0 < len(key) <= LONGEST_LIMIT_KEY):
            raise ConfigurationError(
                f"A Limit takes a key first: one line of up to {LONGEST_LIMIT_KEY} characters."
            )
        for name in ("concurrent", "requests", "tokens", "cost"):
            check_amount(f"The {name} of Limit({key!r})", getattr(self, name), optional=True)
        for name in ("concurrent", "requests"):
            if (count := getattr(self, name)) is not None and (count < 1 or count % 1):
                raise ConfigurationError(f"The {name} of Limit({key!r}) must be 1, 2, 3 or so on.")
        has_window = (self.requests, self.tokens, self.cost) != (None, None, None)
        is_span = type(per) in (int, float) and 0 < per <= LONGEST_WINDOW.total_seconds()
        if has_window and not (is_span or per in ("day", "month")):
            raise ConfigurationError(
                f"Limit({key!r}) needs per=: seconds or a timedelta of up to 31 days, 'day' or "
                f"'month', not {self.per!r}."
            )
        if not has_window and (per is not None or self.concurrent is None):
            raise ConfigurationError(
                f"Limit({key!r}) takes concurrent= alone, or requests=, tokens= or cost= with "
                "per=. For no cap, leave the Limit out."
            )
        object.__setattr__(self, "per", float(per) if is_span else per)
        for name in ("concurrent", "requests", "tokens"):
            object.__setattr__(self, name, (count := getattr(self, name)) and int(count))


def in_seconds(span: Any) -> Any:
    """Convert a `timedelta` to seconds. Any other value is returned as it is."""
    return span.total_seconds() if isinstance(span, timedelta) else span


def check_amount(name: str, value: object, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float | Decimal)
        or not isfinite(value)
        or value < 0
    ):
        wanted = "a number of zero or more" + (", or None" if optional else "")
        raise ConfigurationError(f"{name} must be {wanted}, not {value!r}.")
