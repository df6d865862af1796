"""Describes an exception for `loop.error`, and says how long to wait before a retry."""

import random
import traceback

from flask_solidloop.errors import ConfigurationError, SolidLoopError
from flask_solidloop.store.states import Reason

LONGEST_BACK_OFF = 60
SUBJECT_DELETED = "The row that this loop was started on has been deleted."


def back_off(failures: int, asked: float | None = None) -> float:
    """Seconds until the next try. The jitter keeps loops that failed together apart."""
    if asked is not None:
        return asked * random.uniform(1, 1.1)
    return min(2.0 ** min(failures, 10), LONGEST_BACK_OFF) * random.uniform(0.5, 1)


def describe(error: BaseException) -> str:
    """The text for people: a first line that says what happened, then any traceback."""
    if isinstance(error, SolidLoopError):
        return str(error)
    headline = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error))}"


def reason_for(error: BaseException) -> Reason:
    return Reason.CONFIGURATION if isinstance(error, ConfigurationError) else Reason.EXCEPTION
