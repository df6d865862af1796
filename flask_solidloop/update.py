"""One event of a loop's live stream."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Update:
    """One event from `loop.stream()`: its name in `event`, such as "text", and its `data`."""

    event: str
    data: dict[str, Any]
