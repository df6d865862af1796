"""Reads a loop's turns, each with the history that its model was given."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy.orm import Session, selectinload

from flask_solidloop.engine.api.replay.comparison import ModelTurn, Spend
from flask_solidloop.errors import InvalidTransition
from flask_solidloop.llm.chat import Call
from flask_solidloop.store.models import Loop, Message, ToolCall
from flask_solidloop.store.queries import history, loops
from flask_solidloop.store.queries.history import Entry
from flask_solidloop.store.states import Role

_HANDED_OVER = re.compile(r"The conversation has been handed over\. You are (.+) now\.")


@dataclass(frozen=True, slots=True)
class StoredTurn:
    message_id: int
    position: int
    agent: str
    did: ModelTurn


class StoredConversation:
    def __init__(self, session: Session, loop: Loop) -> None:
        connection, column = session.connection(), loops.table.c
        messages = sa.select(Message).filter_by(loop_id=loop.id, hidden=False)
        messages = messages.options(selectinload(Message.tool_calls)).order_by(Message.position)
        self.turns = list(_turns(loop, list(session.scalars(messages))))
        entries = history.extended(connection, loop.id, 0, [])
        files = history.read_files(connection, loop.id, history.file_parts(entries))
        self._entries = history.with_files(entries, files)
        compacted = sa.select(column.checkpoint_id, column.history_from).filter_by(id=loop.id)
        checkpoint_id, self._history_from = connection.execute(compacted).one()
        self._checkpoint = checkpoint_id and history.read_checkpoint(connection, checkpoint_id)

    def history_before(self, turn: StoredTurn) -> tuple[Entry | None, list[Entry]]:
        """The summary and the messages. A loop knows only what its last summary stands for."""
        entries = [entry for entry in self._entries if entry.position < turn.position]
        if self._checkpoint and self._checkpoint.position < turn.position:
            return self._checkpoint, [e for e in entries if e.position >= self._history_from]
        return None, entries


def handed_to(call: ToolCall) -> str | None:
    """The agent that took the loop over through this call. Only its result says so."""
    result = call.result_message if call.loop.first_agent else None
    found = _HANDED_OVER.search(result.text) if result else None
    return found[1] if found else None


def is_broken_off(message: Message, following: Message | None) -> bool:
    """Whether the provider paused this turn, so that the next message is the rest of it."""
    return bool(
        following and following.role is message.role and not following.meta.get("generated")
    )


def _turns(loop: Loop, messages: list[Message]) -> Iterator[StoredTurn]:
    """Those of the model. A check's own answer is none, nor is a held answer's call a tool's."""
    agent = loop.first_agent or loop.agent
    begun: StoredTurn | None = None
    for message, following in zip(messages, [*messages[1:], None], strict=False):
        if message.role is not Role.ASSISTANT or message.meta.get("generated"):
            continue
        made = [call for call in message.tool_calls if not call.is_answer]
        calls = [Call(each.call_id, each.name, each.raw_arguments) for each in made]
        spend = Spend(message.tokens_prompt, message.tokens_completion, message.cost)
        turn = StoredTurn(
            message.id, message.position or 0, agent, ModelTurn(message.text, calls, spend)
        )
        if begun:
            turn = replace(begun, did=replace(turn.did, spend=begun.did.spend + spend))
        begun = turn if is_broken_off(message, following) else None
        if not begun:
            yield turn
        agent = next(filter(None, map(handed_to, made)), agent)
    if agent != loop.agent:
        raise InvalidTransition(f"Its history does not show where {loop.agent} took it over.")
