"""Replays one loop. The host's settings and middleware run in transactions that are rolled back."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import getattr_static

from sqlalchemy.orm import Session

from flask_solidloop.agent import AnyAgent, agent_for, overrides, subject_is_deleted
from flask_solidloop.engine.api.replay.asking import ReplayLayers, todays_tools
from flask_solidloop.engine.api.replay.comparison import Difference, ModelTurn, Spend, difference
from flask_solidloop.engine.api.replay.stored import StoredConversation
from flask_solidloop.engine.runtime import Runtime, failures
from flask_solidloop.engine.runtime.agent_settings import setting
from flask_solidloop.engine.runtime.history_cache import LoopHistory
from flask_solidloop.engine.state.held_controls import holding_controls
from flask_solidloop.errors import ConfigurationError, InvalidTransition
from flask_solidloop.llm.provider import Provider
from flask_solidloop.llm.provider_errors import Fault, ProviderError
from flask_solidloop.store.host_session import commits_as_savepoints, roll_back
from flask_solidloop.store.models import Loop
from flask_solidloop.store.queries import loops, sessions

RETRIES = 3
LONGEST_WAIT = 60

ChooseProvider = Callable[[Provider], Provider]
"""Gives the provider to ask, from the agent's own."""


@dataclass(frozen=True, slots=True)
class Departure:
    kind: Difference
    turn: int
    message_id: int
    stored: ModelTurn
    new: ModelTurn


@dataclass(slots=True)
class Replay:
    loop_id: int
    agent: str | None = None
    turns: int = 0
    compared: int = 0
    stored: Spend = field(default_factory=Spend)
    """Of the turns that were compared, as is `new`."""
    new: Spend = field(default_factory=Spend)
    departure: Departure | None = None
    error: str | None = None
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def replay(
    runtime: Runtime, loop_id: int, choose: ChooseProvider | None, *, calls_only: bool
) -> Replay:
    """Each request has the stored history, so that calls are answered by their stored results."""
    report = Replay(loop_id)
    try:
        with runtime.fresh_session() as session:
            loop = _load(session, loop_id)
            report.agent, conversation = loop.agent, StoredConversation(session, loop)
        instructions: dict[str, LoopHistory] = {}
        report.turns = len(conversation.turns)
        for number, turn in enumerate(conversation.turns, 1):
            if turn.agent not in instructions:
                with _agent_without_effects(runtime, loop_id, turn.agent) as agent:
                    instructions[turn.agent] = _todays_instructions(runtime, agent, report)
            history = instructions[turn.agent]
            history.was_handed_over = len(instructions) > 1
            history.checkpoint, history.entries = conversation.history_before(turn)
            new = _ask(runtime, report, turn.agent, history, choose)
            report.compared = number
            report.stored, report.new = report.stored + turn.did.spend, report.new + new.spend
            if kind := difference(turn.did, new, calls_only=calls_only):
                report.departure = Departure(kind, number, turn.message_id, turn.did, new)
                break
    except Exception as error:  # One loop's broken setting must not hide the others' results.
        report.error = failures.describe(error)
    return report


def _todays_instructions(runtime: Runtime, agent: AnyAgent, report: Replay) -> LoopHistory:
    connection = runtime.db.session.connection()
    stored_prompt = loops.system_prompt(connection, report.loop_id)
    stored_sessions = sessions.read(connection, report.loop_id)
    with runtime.context_of(agent):
        history = LoopHistory(sessions=todays_tools(agent, stored_sessions))
    is_computed = not isinstance(getattr_static(agent, "system_prompt"), str | None)
    if is_computed and all(overrides(type(agent), n) for n in ("on_mcp_session", "system_prompt")):
        report.note("It used the stored system prompt, since on_mcp_session does not run.")
        history.system_prompt = stored_prompt
    else:
        with runtime.context_of(agent):
            history.system_prompt = setting(agent, "system_prompt")
    return history


def _ask(
    runtime: Runtime, report: Replay, name: str, history: LoopHistory, choose: ChooseProvider | None
) -> ModelTurn:
    failed = 0
    while True:
        try:
            with _agent_without_effects(runtime, report.loop_id, name) as agent:
                provider = choose(setting(agent, "provider")) if choose else None
                layers = ReplayLayers(runtime, agent, history, provider)
                new = layers.run()
                if layers.left_out_tools:
                    report.note("The tools that the provider runs were left out.")
                return new
        except ProviderError as error:
            if error.fault is not Fault.TRANSIENT or failed >= RETRIES:
                raise
            time.sleep(min(failures.back_off(failed, error.retry_after), LONGEST_WAIT))
            failed += 1


@contextmanager
def _agent_without_effects(runtime: Runtime, loop_id: int, name: str) -> Iterator[AnyAgent]:
    """What the host's code commits inside is rolled back, and its controls are dropped."""
    with runtime.fresh_session() as session:
        try:
            if name not in runtime.agents:
                raise ConfigurationError(f"This app has no agent {name!r} any more.")
            agent = agent_for(runtime.agents[name], loop := _load(session, loop_id))
            with commits_as_savepoints(session), holding_controls(loop, []):
                if subject_is_deleted(agent):
                    raise InvalidTransition(failures.SUBJECT_DELETED)
                yield agent
        finally:
            roll_back(session)


def _load(session: Session, loop_id: int) -> Loop:
    if loop := session.get(Loop, loop_id):
        return loop
    raise InvalidTransition(f"There is no loop {loop_id}. It may have been pruned.")
