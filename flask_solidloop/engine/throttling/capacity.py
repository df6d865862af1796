"""The arithmetic of a `Limit`. Nothing here reads or writes the database."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from flask_solidloop.limits import Limit

BUCKETS_PER_WINDOW = 100


@dataclass(frozen=True, slots=True)
class Amount:
    """What a request or a call uses of a limit."""

    requests: int = 1
    tokens: int = 0
    cost: Decimal = Decimal(0)


def caps_of(limit: Limit) -> dict[str, Decimal]:
    """Its amounts for a window, by their names in `Amount`."""
    given = {name: getattr(limit, name) for name in Amount.__match_args__}
    return {name: Decimal(str(cap)) for name, cap in given.items() if cap is not None}


def room(limits: Iterable[Limit], windows: Mapping[str, Any], taken: int, each: Amount) -> float:
    """How many more requests of this size fit now. One that is larger than a cap fills it."""
    fits = [math.inf]
    for limit in limits:
        if limit.concurrent is not None:
            fits.append(limit.concurrent - taken)
        for name, cap in caps_of(limit).items():
            left = cap - getattr(windows.get(str(limit.per)), name, 0)
            if wanted := min(getattr(each, name), cap):
                fits.append(int(left // wanted))
    return max(0, min(fits))


def bucket_seconds(per: float | str) -> float:
    return math.inf if isinstance(per, str) else per / BUCKETS_PER_WINDOW


def expiry(per: float | str, now: datetime) -> datetime:
    """When a use at `now`, in UTC, no longer counts."""
    if not isinstance(per, str):
        # The margin is for the time that a request takes to reach the server, which varies.
        return now + timedelta(seconds=per + min(1, per / 25))
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if per == "day":
        return midnight + timedelta(days=1)
    return (midnight.replace(day=1) + timedelta(days=31)).replace(day=1)
