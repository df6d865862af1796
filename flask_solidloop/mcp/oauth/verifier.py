"""Checks a JWT against the keys that its issuer publishes."""

import logging
import math
import time
from threading import Lock
from typing import Any, cast

from joserfc import jwt
from joserfc.errors import BadSignatureError, ClaimError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from flask_solidloop.mcp.oauth.addresses import OAuthError, check, fetch, reach_of
from flask_solidloop.mcp.oauth.discovery import issuer_metadata
from flask_solidloop.mcp.server_errors import McpFault, McpUnavailable

logger = logging.getLogger("flask_solidloop")

FRESH_SECONDS = 300
STALE_SECONDS = 3600
"""How long keys are used while the issuer cannot be reached."""
FETCH_INTERVAL = 10
"""The least time between two fetches, since anybody can send a token that names an unknown key."""
CLOCK_SKEW = 30

# Public keys only: with HS256, a published key would be the secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_REGISTRY = JWSRegistry(algorithms=[*_ALGORITHMS, "Ed25519", "EdDSA"], strict_check_header=False)


class Verifier:
    def __init__(self, issuer: str, audience: str) -> None:
        self._issuer, self._audience = issuer, audience
        self._keys: KeySet | None = None
        self._fetched_at = self._tried_at = -math.inf
        self._named_issuer = issuer
        self._lock = Lock()

    def claims(self, token: str) -> dict[str, Any]:
        """Raises `ValueError` for a bad token, and `McpUnavailable` if there are no keys."""
        try:
            try:
                found = jwt.decode(token, self._key_set(FRESH_SECONDS), registry=_REGISTRY).claims
            except (InvalidKeyIdError, BadSignatureError):  # The issuer may have a new key.
                found = jwt.decode(token, self._key_set(0), registry=_REGISTRY).claims
            jwt.JWTClaimsRegistry(
                leeway=CLOCK_SKEW,
                iss={"essential": True, "value": self._named_issuer},
                aud={"essential": True, "value": self._audience},
                exp={"essential": True},
            ).validate(found)
        except ClaimError as error:
            raise ValueError(f"The token's {error.claim} is not accepted.") from None
        except (JoseError, ValueError, TypeError, RecursionError):
            raise ValueError("The token is no JWT that the issuer has signed.") from None
        if "cnf" in found:
            raise ValueError("The token is bound to a key, and cannot be used as a bearer token.")
        return found

    def _key_set(self, max_age: float) -> KeySet:
        age = time.monotonic() - self._fetched_at
        # While one thread replaces keys that are merely old, the others go on with them.
        if age >= max_age and self._lock.acquire(blocking=not max_age or age > STALE_SECONDS):
            try:
                if time.monotonic() - self._tried_at >= FETCH_INTERVAL:
                    self._fetch()
            finally:
                self._lock.release()
        if self._keys is None or time.monotonic() - self._fetched_at > STALE_SECONDS:
            raise McpUnavailable(f"The keys of {self._issuer} cannot be read.")
        return self._keys

    def _fetch(self) -> None:
        try:
            reach = reach_of(self._issuer)
            metadata = issuer_metadata(self._issuer, reach, having="jwks_uri")
            status, keys = fetch("GET", check(metadata["jwks_uri"], reach), reach)
            if status != 200:
                raise OAuthError(f"Its jwks_uri answered HTTP {status}.")
            self._keys, self._named_issuer = (
                KeySet.import_key_set(cast(Any, keys)),
                metadata["issuer"],
            )
            self._fetched_at = time.monotonic()
        except (McpFault, JoseError, KeyError, TypeError, ValueError) as error:
            logger.error("The keys of %s cannot be read: %s", self._issuer, error)
        self._tried_at = time.monotonic()
