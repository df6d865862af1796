"""Holds a final answer to the agent's `output_type`."""

import re
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from flask_solidloop.agent import misfits

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.S | re.I)


@lru_cache(maxsize=256)
def schema(output_type: type[BaseModel]) -> dict[str, Any]:
    return output_type.model_json_schema()


def parse(output_type: type[BaseModel] | None, text: str) -> Any:
    if output_type is None:
        return text
    # Without the provider's own structured output, models tend to wrap their JSON in Markdown.
    fenced = None if text.lstrip().startswith(("{", "[")) else _FENCED.search(text)
    return output_type.model_validate_json(fenced[1] if fenced else text)


def objection(output_type: type[BaseModel] | None, text: str) -> str | None:
    """What to tell the model, if its answer does not fit."""
    try:
        parse(output_type, text)
    except ValidationError as error:
        return (
            f"Your answer does not fit the schema:\n{misfits(error)}\nAnswer again, in JSON alone."
        )
    return None
