"""Reads the Retry-After header of a provider or an MCP server."""

import math
import time
from contextlib import suppress

from werkzeug.http import parse_date


def seconds_to_wait(header: str) -> float | None:
    """The wait that a number or a date asks for. Servers send fractions, though HTTP has none."""
    with suppress(ValueError):
        return seconds if 0 <= (seconds := float(header)) < math.inf else None
    with suppress(OverflowError):
        if date := parse_date(header):
            return max(0.0, date.timestamp() - time.time())
    return None
