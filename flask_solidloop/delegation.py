"""The tool that `Agent.as_tool` makes, which gives a task or the whole loop to another agent."""

from dataclasses import dataclass
from itertools import islice
from typing import Any, NoReturn

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import to_json

from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.base_toolset import BaseToolset


@dataclass(frozen=True, slots=True)
class Delegate:
    agent: type[Any]
    hand_over: bool
    attachments: bool


class Delegation(BaseException):
    """Raised by an agent's tool. The call's commit starts a child loop, or hands the loop over."""

    def __init__(self, to: Delegate, task: str) -> None:
        self.to, self.task = to, task


def toolset_for(
    to: Delegate, name: str, description: str, input_type: type[BaseModel] | None
) -> BaseToolset:
    # An agent that takes the loop over reads its history, and so needs no task.
    model = input_type or create_model("Task", task=(str, "" if to.hand_over else ...))

    def delegate(**arguments: Any) -> NoReturn:
        try:
            given: Any = model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            problems = describe_validation_error(error)
            raise ToolError(f"The arguments do not fit:\n{problems}") from None
        task = given.model_dump_json(by_alias=True) if input_type else given.task
        if not task.strip() and not to.hand_over:
            raise ToolError("The task is empty. Say what is to be done.")
        raise Delegation(to, task)

    toolset = BaseToolset(name)
    toolset.tool(
        delegate,
        name=name,
        description=description,
        input_schema=model.model_json_schema(),
        needs_loop=True,
        if_interrupted="retry",  # Its only effect comes about in its commit.
    )
    return toolset


def describe_validation_error(error: ValidationError) -> str:
    """A line for each place where what a model wrote does not fit its type."""
    lines = (f"- {'.'.join(map(str, e['loc'])) or 'all of it'}: {e['msg']}" for e in error.errors())
    return "\n".join(islice(lines, 20))
