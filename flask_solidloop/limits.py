"""The limits that an agent sets on its loops."""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from math import isfinite
from typing import Any

from flask_solidloop.errors import ConfigurationError

FURTHEST = timedelta(days=36_525)
"""The longest span of time that anything is scheduled for, or kept for."""
LARGEST_JSON = 10_000_000
"""The most characters in a loop's state, written as JSON."""
HIGHEST_PRIORITY = 999_999_999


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
