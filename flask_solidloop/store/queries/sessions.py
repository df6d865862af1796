"""Stores a loop's MCP sessions and the tools that they offer."""

from dataclasses import dataclass, fields, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.content import storable_json
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.store.models import McpSession, McpTool, ToolCall
from flask_solidloop.store.models.base import table_of
from flask_solidloop.store.queries.compiled import Compiled
from flask_solidloop.store.states import CallStatus

table, tools, calls = table_of(McpSession), table_of(McpTool), table_of(ToolCall)

_STATE = [field.name for field in fields(SessionState) if field.name in table.c]
_TOOL = [field.name for field in fields(OfferedTool)]
_new = insert(table)
_UPSERT = Compiled(
    _new.on_conflict_do_update(
        index_elements=["loop_id", "name"],
        set_={name: _new.excluded[name] for name in ["transport", *_STATE]},
    ).returning(table.c.id)
)
_FORGET_TOOLS = Compiled(tools.delete().where(tools.c.session_id == sa.bindparam("session")))
_KEEP_ONLY = Compiled(
    table.delete().where(
        table.c.loop_id == sa.bindparam("loop"),
        table.c.name != sa.all_(sa.bindparam("names", type_=sa.ARRAY(sa.Text))),
    )
)
_ADD_TOOL = Compiled(tools.insert().inline())
_SESSIONS = Compiled(
    sa.select(table.c.id, table.c.name, table.c.transport, *table.c[tuple(_STATE)]).where(
        table.c.loop_id == sa.bindparam("loop_id")
    )
)
_TOOLS = Compiled(
    sa.select(tools.c.session_id, *tools.c[tuple(_TOOL)])
    .where(tools.c.session_id == sa.any_(sa.bindparam("ids", type_=sa.ARRAY(sa.BigInteger))))
    .order_by(tools.c.id)
)
_this = table.c.id == sa.bindparam("session")
_READ_STATE = Compiled(sa.select(*table.c[tuple(_STATE)]).where(_this))
_SAVE_STATE = Compiled(table.update().where(_this))
_OPEN_CALLS = (
    sa.select(sa.func.count())
    .select_from(table.join(tools, tools.c.session_id == table.c.id))
    .join(calls, (calls.c.loop_id == table.c.loop_id) & (calls.c.name == tools.c.name))
    .where(_this, calls.c.status.in_([status for status in CallStatus if status.is_open]))
)


@dataclass(slots=True)
class SessionRow:
    id: int
    name: str
    transport: str
    state: SessionState
    tools: list[OfferedTool]


def save(
    connection: sa.Connection,
    loop_id: int,
    name: str,
    transport: str,
    state: SessionState,
    offered: list[OfferedTool],
) -> SessionRow:
    row = {"loop_id": loop_id, "name": name, "transport": transport, **_columns(state)}
    session_id = _UPSERT.first_value(connection, row)
    return SessionRow(
        session_id, name, transport, state, save_tools(connection, session_id, offered)
    )


def save_tools(
    connection: sa.Connection, session_id: int, offered: list[OfferedTool]
) -> list[OfferedTool]:
    _FORGET_TOOLS.run(connection, {"session": session_id})
    if rows := [_columns(tool) for tool in offered]:
        _ADD_TOOL.run_each(connection, [{"session_id": session_id, **row} for row in rows])
    return [OfferedTool(**row) for row in rows]


def save_state(connection: sa.Connection, session_id: int, state: SessionState) -> None:
    """Merges a call's view of its session with what parallel calls stored. The loop is locked."""
    for stored in _READ_STATE.run(connection, {"session": session_id}):
        merged = _merged(SessionState(*stored), state)
        # The model made this turn's other calls before it knew of the loss, so they are refused
        # too. The last of them clears the flag, just before it is closed.
        if state.is_loss_reported and connection.scalar(_OPEN_CALLS, {"session": session_id}) == 1:
            merged.was_lost = False
        _SAVE_STATE.run(connection, {"session": session_id, **_columns(merged)})


def note_possible_write(connection: sa.Connection, loop_id: int, tool_name: str) -> bool:
    """For a call whose worker could not report on it. Returns whether a session has changed."""
    offers_it = sa.exists().where(tools.c.session_id == table.c.id, tools.c.name == tool_name)
    can_be_lost = (table.c.transport != "in_process") & table.c.session_id.is_not(None)
    noting = table.update().where(table.c.loop_id == loop_id, can_be_lost, offers_it)
    return connection.execute(noting.values(has_writes=True)).rowcount > 0


def keep_only(connection: sa.Connection, loop_id: int, names: list[str]) -> None:
    _KEEP_ONLY.run(connection, {"loop": loop_id, "names": names})


def read(connection: sa.Connection, loop_id: int) -> list[SessionRow]:
    found = {
        session_id: SessionRow(session_id, name, transport, SessionState(*state), [])
        for session_id, name, transport, *state in _SESSIONS.run(connection, {"loop_id": loop_id})
    }
    if found:
        for session_id, *tool in _TOOLS.run(connection, {"ids": list(found)}):
            found[session_id].tools.append(OfferedTool(*tool))
    return sorted(found.values(), key=lambda session: session.id)


def _merged(stored: SessionState, new: SessionState) -> SessionState:
    was_lost = stored.was_lost or new.was_lost
    if stored.session_id == new.session_id:
        return replace(new, has_writes=stored.has_writes or new.has_writes, was_lost=was_lost)
    if stored.has_writes and not new.was_lost:
        # A parallel call has written in another session. Only one of the two can be kept.
        return replace(new, was_lost=True) if new.has_writes else stored
    return replace(new, was_lost=was_lost)


def _columns(value: SessionState | OfferedTool) -> dict[str, Any]:
    names = _STATE if isinstance(value, SessionState) else _TOOL
    return {name: storable_json(getattr(value, name)) for name in names}
