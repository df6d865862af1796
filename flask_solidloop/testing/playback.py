"""Plays a file of `flask solidloop export` back as a new loop, with no provider."""

import json
import os
from collections.abc import Collection
from copy import copy
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from flask_solidloop.delegation import describe_validation_error
from flask_solidloop.engine.api import inputs
from flask_solidloop.engine.api.export import Conversation, UserMessage, content_of
from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.errors import ConfigurationError, did_you_mean
from flask_solidloop.store.models import Loop
from flask_solidloop.testing.job_runner import run_jobs
from flask_solidloop.testing.player import Player


def play_back(
    path: str | os.PathLike[str], *, run_tools: bool | Collection[str] = False, **options: Any
) -> Loop:
    """Start the file's agent, act as its model, user and approvers did, and return the loop.

    It commits, and runs jobs until the file ends or the loop can follow it no further.

    Args:
        path: A file that `flask solidloop export` wrote.
        run_tools: `True`, or the names of the tools that really run. The other calls get the
            file's results.
        options: For `Agent.start`, as `subject=`. The file gives `state`, `title` and `tenant`.
    """
    conversation, runtime = _read(Path(path)), current_runtime()
    if (agent := runtime.agents.get(conversation.agent)) is None:
        hint = did_you_mean(conversation.agent, runtime.agents)
        raise ConfigurationError(f"{path} is of the agent {conversation.agent!r}. {hint}")
    first = next(iter(conversation.messages), None)
    if not isinstance(first, UserMessage):
        raise ConfigurationError(f"The messages of {path} must begin with one of the user's.")
    player = Player(conversation, run_tools)
    stored = conversation.model_dump(include={"state", "title", "tenant"})
    loop = agent.start(content_of(first.content), **stored | options)
    player.begin(loop)

    stacks = runtime.llm_middlewares, runtime.tool_middlewares
    runtime.llm_middlewares, runtime.tool_middlewares = turns, calls = (
        copy(stacks[0]),
        copy(stacks[1]),
    )
    turns.use(player.answer_turn, live_text=True)
    calls.insert_before(next(iter(calls)), player.answer_call)
    try:
        while True:
            runtime.db.session.commit()
            run_jobs()
            if not player.act_as_people(loop):
                return loop
    finally:
        runtime.llm_middlewares, runtime.tool_middlewares = stacks


def _read(path: Path) -> Conversation:
    try:
        conversation = Conversation.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        why = f"\n{describe_validation_error(error)}"
    except (ValueError, RecursionError) as error:
        why = f" It is not JSON in UTF-8: {error}."
    else:
        try:
            inputs.json_object(conversation.state, "Its state")
            return conversation
        except ValueError as error:
            why = f" {error}"
    raise ConfigurationError(f"{path} is not as `flask solidloop export` writes it.{why}")
