"""A cron expression in a time zone, and what to start at its ticks."""

from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from flask_solidloop.content import Content
from flask_solidloop.errors import ConfigurationError


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    cron: str
    tz: str
    content: Content

    def __post_init__(self) -> None:
        if not isinstance(self.content, str | list) or not self.content:
            raise ConfigurationError("schedule() takes a cron expression, and then the message.")
        try:
            ZoneInfo(self.tz)
        except (KeyError, ValueError, TypeError, OSError):
            raise ConfigurationError(
                f"There is no time zone {self.tz!r}. Name one as in tz='Europe/Oslo'."
            ) from None
        try:
            self.tick_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise ConfigurationError(
                f"{self.cron!r} is no schedule: {str(error).lower() or 'it never comes'}. Give the "
                "minute, hour, day, month and weekday, as in '0 3 * * *' for 03:00 every day."
            ) from None

    @property
    def timing(self) -> str:
        return f"{self.cron} {self.tz}"

    def tick_after(self, moment: datetime) -> datetime:
        # In the hour that summer time repeats, the library's next tick may be in the past.
        ticks = CronSim(self.cron, moment.astimezone(ZoneInfo(self.tz)))
        return next(tick for tick in (each.astimezone(UTC) for each in ticks) if tick > moment)
