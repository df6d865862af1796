"""Validates a final answer against the agent's `output_type`, and reads it back later."""

import re
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from flask_solidloop.delegation import describe_validation_error
from flask_solidloop.engine.steps.turn import stored_output
from flask_solidloop.llm.arguments import parse_arguments

_FENCED = re.compile(r"```(?:json)?[ \t]*\r?\n(.*)```", re.S | re.I)


@lru_cache(maxsize=256)
def schema(output_type: type[BaseModel]) -> dict[str, Any]:
    return output_type.model_json_schema()


def parse(output_type: type[BaseModel] | None, text: str) -> Any:
    return output_type.model_validate_json(_unfenced(text)) if output_type else text


def validate(output_type: type[BaseModel] | None, text: str) -> tuple[Any, str | None]:
    """The answer's stored form and `None`, or `None` and the correction to send to the model."""
    try:
        return output_type and stored_output.dump(parse(output_type, text)), None
    except ValidationError as error:
        lines = describe_validation_error(error)
        return None, f"Your answer does not fit the schema:\n{lines}\nAnswer again, in JSON alone."


def read(output_type: type[BaseModel] | None, text: str, stored: Any) -> Any:
    """The output of a completed loop. Release 0.1 stored only the text of a typed one."""
    if stored is not None:
        return stored_output.load(stored, output_type)
    try:
        return parse(output_type, text)
    except ValidationError:  # The type has changed since, or the agent had none then.
        fields = parse_arguments(_unfenced(text))
        return output_type.model_construct(**fields) if output_type and fields else text


def _unfenced(text: str) -> str:
    """Without the provider's own structured output, models tend to wrap their JSON in Markdown."""
    fenced = None if text.lstrip().startswith(("{", "[")) else _FENCED.search(text)
    return fenced[1] if fenced else text
