"""Encrypts the `secrets` of OAuth's rows, with keys that can be rotated."""

import json
from base64 import urlsafe_b64encode
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from flask_solidloop.engine.runtime import Runtime
from flask_solidloop.engine.runtime.logs import logger
from flask_solidloop.errors import ConfigurationError
from flask_solidloop.store.models import OAuthConsent, OAuthGrant, OAuthRegistration
from flask_solidloop.store.models.base import table_of


def encrypt(runtime: Runtime, row_key: str, secrets: dict[str, Any]) -> str:
    """The row's key goes in too, so that the text is of no use in another row."""
    return _cipher(runtime).encrypt(json.dumps([row_key, secrets]).encode()).decode()


def decrypt(runtime: Runtime, row_key: str, text: str) -> dict[str, Any] | None:
    """`None` if none of the app's keys opens it."""
    try:
        made_for, secrets = json.loads(_cipher(runtime).decrypt(text))
    except InvalidToken:
        logger.warning("No key of this app opens a stored OAuth secret, so it counts as missing.")
        return None
    return secrets if made_for == row_key else None


def reencrypt(runtime: Runtime) -> tuple[int, int]:
    """Encrypt every row with the first key. Returns how many were, and how many no key opens."""
    cipher, done, unreadable = _cipher(runtime), 0, 0
    with runtime.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        for table in map(table_of, (OAuthGrant, OAuthConsent, OAuthRegistration)):
            page, last = sa.select(table.c.key, table.c.secrets).order_by(table.c.key), ""
            while rows := connection.execute(page.where(table.c.key > last).limit(100)).all():
                for last, text in rows:
                    # A row that has changed meanwhile was written with the first key.
                    unchanged = table.update().filter_by(key=last, secrets=text)
                    try:
                        connection.execute(unchanged.values(secrets=cipher.rotate(text).decode()))
                        done += 1
                    except InvalidToken:
                        unreadable += 1
    return done, unreadable


def _cipher(runtime: Runtime) -> MultiFernet:
    config = runtime.app.config
    keys = runtime.settings.encryption_keys or (
        config["SECRET_KEY"],
        *(config["SECRET_KEY_FALLBACKS"] or ()),
    )
    if not keys[0]:
        raise ConfigurationError(
            "OAuth tokens are stored encrypted. Set SECRET_KEY, or SOLIDLOOP_ENCRYPTION_KEYS."
        )
    return MultiFernet(map(_derived, keys))


@lru_cache(maxsize=32)
def _derived(key: str | bytes) -> Fernet:
    derivation = HKDF(SHA256(), 32, salt=None, info=b"flask-solidloop oauth")
    return Fernet(
        urlsafe_b64encode(derivation.derive(key.encode() if isinstance(key, str) else key))
    )
