"""What a model did in a turn, and how two such turns differ. Nothing here reads the database."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum

from flask_solidloop.llm.arguments import parse_arguments
from flask_solidloop.llm.chat import Call


class Difference(StrEnum):
    TOOL = "another tool"
    """Also a call in place of an answer, or the reverse."""
    ARGUMENTS = "other arguments"
    ANSWER = "another answer"


@dataclass(frozen=True, slots=True)
class Spend:
    tokens_prompt: int = 0
    tokens_completion: int = 0
    cost: Decimal | None = Decimal(0)
    """`None` if any turn has no known price."""

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(
            self.tokens_prompt + other.tokens_prompt,
            self.tokens_completion + other.tokens_completion,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )


@dataclass(frozen=True, slots=True)
class ModelTurn:
    text: str
    calls: Sequence[Call]
    spend: Spend
    is_whole: bool = True
    """It was neither refused nor cut off."""


def difference(stored: ModelTurn, new: ModelTurn, *, calls_only: bool) -> Difference | None:
    """The order of calls and of keys, white space, and text beside a call make no difference."""
    if sorted(call.name for call in stored.calls) != sorted(call.name for call in new.calls):
        return Difference.TOOL
    unmatched = [(call.name, _meaning(call.arguments)) for call in stored.calls]
    for call in new.calls:
        if (made := (call.name, _meaning(call.arguments))) not in unmatched:
            return Difference.ARGUMENTS
        unmatched.remove(made)
    if stored.calls:
        return None
    is_same = calls_only or _meaning(stored.text) == _meaning(new.text)
    return None if is_same and new.is_whole else Difference.ANSWER


def _meaning(text: str) -> object:
    value = parse_arguments(text)
    return text.split() if value is None else _typed(value)


def _typed(value: object) -> object:
    """So that true does not equal 1."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    return isinstance(value, bool), value
