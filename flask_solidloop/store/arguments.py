"""Reads the arguments of a tool call, which are stored as the text that the model wrote."""

from typing import Any

from pydantic_core import from_json

from flask_solidloop.content import storable_json


def parse_arguments(text: str) -> dict[str, Any]:
    """Raises a `ValueError` whose text is meant for the model."""
    try:
        arguments = from_json(text.strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"The arguments are not valid JSON: {error}.") from None
    if not isinstance(arguments, dict | None):
        raise ValueError("The arguments must be a JSON object.")
    storable: dict[str, Any] = storable_json(arguments or {})
    return storable
