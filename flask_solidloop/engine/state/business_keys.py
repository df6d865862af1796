"""A tool's `key=`: among all loops of a tenant, one call at a time has a key, and one succeeds.

A call takes its key in a commit of its own, before it runs, so a worker's death never parts the
key's row from the call's. Only that call's loop changes the row afterwards.
"""

import json
from uuid import UUID, uuid4, uuid5

from sqlalchemy.orm import Session

from flask_solidloop.engine.state.change import Change
from flask_solidloop.store.queries import business_keys, waitlists
from flask_solidloop.store.queries.rows import CallRow
from flask_solidloop.store.states import CallStatus, WaitingFor

_NAMESPACE = UUID("3b0c5f0e-6d52-4c0b-9a55-1f7f6a1c2d84")  # Stored keys depend on it.

DONE_EARLIER = "[This was done earlier, and was not done again. "
"""How the result of a call begins whose key had succeeded."""


def digest_of(tenant: str | None, key: str) -> UUID:
    return uuid5(_NAMESPACE, json.dumps([tenant, key]))


def waitlist_of(key: UUID) -> str:
    return f"{WaitingFor.RESULT} {key}"


def note_edit(call: CallRow) -> None:
    """Its new arguments may name another act. It keeps its key until a worker has found out."""
    if call.has_key:
        call.idempotency_key = uuid4()


def is_confirmed(call: CallRow) -> bool:
    """Whether the call has a key, a `digest_of`, and has not been edited since it took that."""
    return call.has_key and call.idempotency_key.version == 5


def note_outcome(change: Change, call: CallRow) -> None:
    """Call it when a call with a key closes. If its outcome is unknown, it keeps the key."""
    change.runtime.throttling.has_news.set()
    if call.in_doubt:
        return
    if call.status is CallStatus.COMPLETED and call.attempts:
        business_keys.update_own(change.connection, call.id, {"has_succeeded": True})
    else:
        release(change, call)


def release(change: Change, call: CallRow) -> None:
    """Give the call's key up. One that is in doubt stays so, as if its call had been deleted."""
    owner = -call.id if call.in_doubt else None
    business_keys.update_own(change.connection, call.id, {"call_id": owner})
    call.has_key = False


def wake_waiters(session: Session) -> None:
    """Wake the calls that wait for a key whose own call is no longer under way."""
    for key in business_keys.take_awaited(session.connection()):
        if not waitlists.wake_all(session, waitlist_of(key)):
            business_keys.update(session.connection(), key, has_waiters=True)
