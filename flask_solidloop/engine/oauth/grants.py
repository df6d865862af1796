"""Reads and writes a grant's tokens, and holds the lock under which they change."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from threading import Lock
from typing import Self
from weakref import WeakValueDictionary

from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth import keyring
from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.mcp.oauth.client import Credentials, OAuthClient, Tokens
from flask_solidloop.mcp.oauth.discovery import Authority
from flask_solidloop.mcp.server_errors import McpFault, McpUnavailable
from flask_solidloop.store.models import OAuthGrant
from flask_solidloop.store.queries import loops, oauth

EARLY_SECONDS = 60
"""A token is replaced this long before it expires, or after half its life if that is later."""
LONGEST_WAIT = 45

_thread_locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()
_registry_lock = Lock()


@dataclass(frozen=True, slots=True)
class Grant:
    """What a row of `oauth_grants` keeps encrypted."""

    authority: Authority
    credentials: Credentials
    tokens: Tokens
    asked_scopes: list[str]
    registration_key: str | None = None
    """Set if the app registered these credentials itself."""

    @classmethod
    def read(cls, runtime: Runtime, key: str, secrets: str) -> Self | None:
        if (found := keyring.decrypt(runtime, key, secrets)) is None:
            return None
        kinds = {"authority": Authority, "credentials": Credentials, "tokens": Tokens}
        return cls(**found | {name: kind(**found[name]) for name, kind in kinds.items()})

    def write(self, runtime: Runtime, session: Session, row: OAuthGrant) -> None:
        row.secrets = keyring.encrypt(runtime, row.key, asdict(self))
        row.issuer, row.scopes = self.authority.issuer, self.tokens.scopes or self.asked_scopes
        row.refresh_at = None
        if (life := self.tokens.lifetime) is not None:
            early = min(life / 2, EARLY_SECONDS) if self.tokens.refresh or not row.principal else 0
            row.refresh_at = loops.clock(session.connection()) + timedelta(seconds=life - early)

    def replace(
        self, runtime: Runtime, session: Session, key: str, server: str, owner: Owner
    ) -> None:
        """Store it as a new connection, in place of any earlier one."""
        oauth.delete_grants(session.connection(), key=key)
        row = OAuthGrant(key=key, server=server, **asdict(owner))
        self.write(runtime, session, row)
        session.add(row)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@contextmanager
def locked(runtime: Runtime, key: str) -> Iterator[Session]:
    """A transaction that has this key to itself across the fleet.

    It is outside the host's pool, and a process's other threads wait without a connection.
    """
    with _registry_lock:
        lock = _thread_locks.setdefault(key, Lock())
    if not lock.acquire(timeout=LONGEST_WAIT):
        raise McpUnavailable("Another request to its authorization server has not ended.")
    try:
        with runtime.side_engine() as engine:
            own = engine.execution_options(isolation_level="READ COMMITTED")
            with Session(own, expire_on_commit=False) as session, session.begin():
                oauth.lock(session, key)
                yield session
    finally:
        lock.release()


def disconnect(runtime: Runtime, principal: object, server: str) -> bool:
    owner, connection = Owner.of(principal), runtime.db.session.connection()
    deleted = oauth.delete_grants(connection, server=server, **asdict(owner))
    for grant in filter(None, (Grant.read(runtime, *row) for row in deleted)):
        try:
            if grant.authority.metadata.get("revocation_endpoint"):
                OAuthClient(grant.authority, grant.credentials).revoke(grant.tokens)
        except McpFault as fault:
            logger.warning("The tokens for %r are deleted, but not revoked: %s", server, fault)
    return bool(deleted)
