"""Gives a client of the sessionless protocol a row among the sessions, so that people find it.

The row stands for one endpoint, principal and client name. It grants nothing.
"""

import sqlalchemy as sa
from sqlalchemy.orm import Session

from flask_solidloop.content import storable, storable_json
from flask_solidloop.mcp import protocol
from flask_solidloop.redaction import Redactor
from flask_solidloop.store.queries import events, inbound_sessions
from flask_solidloop.web.inbound_log import InboundEvent


def key_of(message: protocol.Json) -> str:
    """In place of a session's id. No header can hold its line break."""
    info = protocol.member(protocol.meta_of(message), protocol.CLIENT_INFO_KEY)
    return f"\n{info.get('name')!s:.200}"


def register(db: Session, digest: str, entry: InboundEvent) -> None:
    """Add the row after the client's first request has committed, so that no race undoes that."""
    meta, caller = protocol.meta_of(entry.message), entry.caller
    assert caller
    try:
        session = inbound_sessions.open_session(
            db.connection(),
            digest,
            protocol.MODERN_VERSION,
            toolset=entry.toolset,
            by=storable(Redactor("", {}, entry.token).text(caller.name)),
            subject_type=caller.subject_type,
            subject_id=caller.subject_id,
            client_info=storable_json(protocol.member(meta, protocol.CLIENT_INFO_KEY)),
            capabilities=storable_json(protocol.member(meta, protocol.CAPABILITIES_KEY)),
        )
        linking = events.table.update().where(events.table.c.id == entry.event_id)
        db.connection().execute(linking.values(inbound_session_id=session.id))
        db.commit()
    except sa.exc.SQLAlchemyError:
        db.rollback()  # Its next request tries again.
