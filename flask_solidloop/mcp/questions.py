"""`ctx.ask`. A tool that has asked runs again from the top, with the answers so far.

An answer is JSON: the question's `message`, with its `value` or with why it is `unanswered`.
"""

from dataclasses import dataclass
from itertools import islice
from typing import Any

from jsonschema import Draft202012Validator
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json
from referencing import Registry

from flask_solidloop.content import storable
from flask_solidloop.errors import ConfigurationError, Unanswered
from flask_solidloop.mcp.protocol import Json

LONGEST_QUESTION = 20_000


@dataclass(frozen=True, slots=True)
class Question:
    """What a tool has asked: its `message`, and the JSON `schema` that an answer must fit.

    `error` says why the last answer was not taken, if the question is asked for that reason.
    """

    message: str
    schema: dict[str, Any]
    error: str | None = None


class CannotAsk(Unanswered):
    """The caller has no way to show a question."""


class Asking(BaseException):
    """Raised by `ctx.ask`. It is no `Exception`, so a tool's own `except` lets it through."""

    def __init__(self, question: Question, answers: list[Json], timeout: float | None) -> None:
        self.question, self.timeout = question, timeout
        self.answers = answers
        """Those to the questions before it."""


def answer_to(
    message: str, kind: Any, timeout: float | None, answers: list[Json], index: int
) -> Any:
    """The answer to a call's question number `index`. Raises `Asking` if there is none yet.

    An answer counts only for the words that it was given to, since they may name a price.
    """
    if not isinstance(message, str) or not message.strip() or len(message) > LONGEST_QUESTION:
        raise ConfigurationError(f"ask() takes a question of 1 to {LONGEST_QUESTION:,} characters.")
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(kind)
        schema = adapter.json_schema()
    except PydanticUserError:
        raise ConfigurationError(
            f"ask() cannot ask for {kind!r}. Pass str, bool, a Literal or a Pydantic model."
        ) from None
    message, error = storable(message), None
    if index < len(answers) and (given := answers[index])["message"] == message:
        if "unanswered" in given:
            raise Unanswered(given["unanswered"])
        try:
            return adapter.validate_json(to_json(given["value"]))
        except ValidationError as invalid:
            errors = invalid.errors()  # A person reads these, so Pydantic's prefix goes.
            error = _listed((e["loc"], e["msg"].removeprefix("Value error, ")) for e in errors)
    raise Asking(Question(message, schema, error), answers[:index], timeout)


def check_answer(schema: Json, value: Any) -> None:
    """Raise `ValueError` unless this JSON fits a question's schema."""
    formats = Draft202012Validator.FORMAT_CHECKER
    # With its default registry, jsonschema would fetch any URL that a `$ref` names.
    validator = Draft202012Validator(schema, registry=Registry(), format_checker=formats)
    problems = ((error.absolute_path, error.message) for error in validator.iter_errors(value))
    if listed := _listed(problems):
        raise ValueError(f"The answer does not fit. {listed}")


def _listed(problems: Any) -> str:
    lines = (
        f"{'.'.join(map(str, path))}: {problem}" if path else problem
        for path, problem in islice(problems, 10)
    )
    return storable("; ".join(line[:300] for line in lines))
