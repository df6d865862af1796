"""Stores a loop's MCP sessions and the tools that they offer."""

from dataclasses import dataclass, fields
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from flask_solidloop.content import storable_json
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.transport import SessionState
from flask_solidloop.store.compiled import Compiled, update_row
from flask_solidloop.store.models import McpSession, McpTool
from flask_solidloop.store.models.base import table_of

table, tools = table_of(McpSession), table_of(McpTool)

_STATE = [field.name for field in fields(SessionState)]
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
    _FORGET_TOOLS.run(connection, {"session": session_id})
    if rows := [_columns(tool) for tool in offered]:
        _ADD_TOOL.run_each(connection, [{"session_id": session_id, **row} for row in rows])
    return SessionRow(session_id, name, transport, state, [OfferedTool(**row) for row in rows])


def save_state(connection: sa.Connection, session_id: int, state: SessionState) -> None:
    update_row(connection, table, session_id, _columns(state))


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


def _columns(value: SessionState | OfferedTool) -> dict[str, Any]:
    return {name: storable_json(getattr(value, name)) for name in (f.name for f in fields(value))}
