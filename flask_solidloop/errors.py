"""The exceptions that users raise or catch."""

from collections.abc import Iterable
from datetime import timedelta
from difflib import get_close_matches


class SolidLoopError(Exception):
    """The base of every error that Flask-SolidLoop raises."""


class ConfigurationError(SolidLoopError):
    """The app, an agent, a provider or a toolset is set up wrongly. The message gives the fix."""


class InvalidTransition(SolidLoopError):
    """A loop or a tool call is in a state that does not allow what was asked."""


class ToolError(SolidLoopError):
    """Raise it in a tool to answer the caller with this text, as an error."""


class Unanswered(ToolError):
    """`ctx.ask` got no answer: the user declined, wrote a message instead, or took too long."""


class Refuse(SolidLoopError):
    """Raise it in `check_input` or `check_output` to answer the user with `text` instead."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise ConfigurationError('Refuse takes the answer, as in Refuse("I cannot help.").')
        super().__init__(text)
        self.text = text


class Revise(SolidLoopError):
    """Raise it in `check_output` to tell the model `why` it has to answer again."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why


class Hold(SolidLoopError):
    """Raise it in `check_output` to have a person approve the answer. They are shown `why`."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why


class Postpone(SolidLoopError):
    """Raise it in a middleware to run the step again in `seconds`. That counts as no retry."""

    def __init__(self, seconds: float | timedelta) -> None:
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        self.seconds = max(0.0, span)
        super().__init__(f"postponed for {self.seconds:g} s")


class Pause(SolidLoopError):
    """Raise it in a middleware to pause the loop. `why` becomes `loop.error`."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why = why


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known name, or else all of them."""
    names = sorted(known)
    if nearest := get_close_matches(typed, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Known: {', '.join(names) or 'none'}."
