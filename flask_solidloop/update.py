"""One event of a loop's live stream."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Update:
    """What `loop.stream()` yields: the name and the payload of one event."""

    event: str
    data: dict[str, Any]
