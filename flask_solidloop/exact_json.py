"""Reads and writes JSON without rounding its numbers."""

from __future__ import annotations

import json
import re
import sys
from decimal import Decimal
from typing import Any, Self
from uuid import uuid4

from pydantic_core import from_json

_MAY_ROUND = re.compile(rb"\d[\d.]{15}|\d[eE]")
_LARGEST = sys.float_info.max
_PLACEHOLDER = uuid4().hex


class LongNumber(float):
    """A JSON number that a float would change. It acts as the nearest float, and keeps its text."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, max(-_LARGEST, min(float(text), _LARGEST)))
        number.text = text
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return LongNumber, (self.text,)

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return self.text == other.text if isinstance(other, LongNumber) else float(self) == other

    __hash__ = float.__hash__

    @property
    def is_in_range(self) -> bool:
        return 0 < abs(float(self.text)) <= _LARGEST


def loads(text: str | bytes) -> Any:
    """Raises `ValueError` also for NaN, a lone surrogate, or nesting over 200 levels deep."""
    data = text.encode() if isinstance(text, str) else text
    value = from_json(data, allow_inf_nan=False)
    return json.loads(data, parse_float=parse_float) if _MAY_ROUND.search(data) else value


def parse_float(text: str) -> float:
    """For `json.loads`: a plain float where that loses nothing, and otherwise a `LongNumber`."""
    number = float(text)
    if not 0 < abs(number) <= _LARGEST:
        is_exact = not text.lower().partition("e")[0].strip("-0.")
    else:
        # From 2**53 on, int(number) may differ from the digits that repr(number) shows.
        is_exact = Decimal(text) == Decimal(repr(number) if abs(number) < 2**53 else number)
    return number if is_exact else LongNumber(text)


def dumps(value: Any, **options: Any) -> str:
    """`json.dumps`, but a `LongNumber` or a `Decimal` is written as a number with every digit."""
    numbers: list[str] = []

    # The standard encoder has no hook for numbers, so they pass through it as strings.
    def with_placeholders(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: with_placeholders(each) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [with_placeholders(each) for each in item]
        if isinstance(item, LongNumber) or (isinstance(item, Decimal) and item.is_finite()):
            numbers.append(str(item))
            return f"{_PLACEHOLDER}{len(numbers) - 1}"
        return item

    text = json.dumps(with_placeholders(value), ensure_ascii=False, **options)
    return (
        re.sub(rf'"{_PLACEHOLDER}(\d+)"', lambda m: numbers[int(m[1])], text) if numbers else text
    )
