"""Finds the account that a chat's customer has to connect for it to go on."""

from typing import NamedTuple

import sqlalchemy as sa
from flask import current_app
from sqlalchemy.orm import Session

from flask_solidloop.engine.oauth.principals import Owner
from flask_solidloop.store.models.oauth import LINK_ENDPOINT, awaited_consent, link_to

_ANY_KEY = "consent-key"


class AwaitedAccount(NamedTuple):
    url: str
    server: str


class Accounts:
    """Made in a request, so that a stream can build links once that has ended."""

    def __init__(self, subject: object) -> None:
        self._owner = Owner.of(subject)
        self._link = link_to(_ANY_KEY) if LINK_ENDPOINT in current_app.extensions else None

    def awaited(self, connection: sa.Connection, loop_id: int) -> AwaitedAccount | None:
        """`None` also if the account is someone else's, or the app has no page for it."""
        with Session(connection) as session:
            consent = awaited_consent(session, loop_id)
            if not (self._link and consent and Owner.stored_in(consent) == self._owner):
                return None
            return AwaitedAccount(self._link.replace(_ANY_KEY, consent.key), consent.server)
