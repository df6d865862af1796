"""What is said and done about a step that went wrong."""

import random
import traceback

from flask_solidloop.engine.runtime import AnyAgent
from flask_solidloop.errors import ConfigurationError, SolidLoopError
from flask_solidloop.store.states import Reason

LONGEST_BACK_OFF = 60
SUBJECT_IS_GONE = "The row that this loop was started on has been deleted."


def back_off(failures: int, asked: float | None = None) -> float:
    """Seconds until the next try. The jitter keeps loops that failed together apart."""
    if asked is not None:
        return asked * random.uniform(1, 1.1)
    return min(2.0 ** min(failures, 10), LONGEST_BACK_OFF) * random.uniform(0.5, 1)


def describe(error: BaseException) -> str:
    """For people. Its first line says what happened."""
    if isinstance(error, SolidLoopError):
        return str(error)
    headline = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return f"{headline}\n\n{''.join(traceback.format_exception(error))}"


def reason_for(error: BaseException) -> Reason:
    return Reason.CONFIGURATION if isinstance(error, ConfigurationError) else Reason.EXCEPTION


def subject_is_gone(agent: AnyAgent) -> bool:
    return agent._row.subject_id is not None and agent.subject is None
