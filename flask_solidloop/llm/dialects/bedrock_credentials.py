"""Signs a request with the AWS credentials that botocore finds and refreshes."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import httpx

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.dialects.cloud import import_extra
from flask_solidloop.llm.provider_errors import Fault, ProviderError

_session_lock = threading.Lock()
"""A botocore session is not safe for threads. The credentials that it has found are."""


@cache
def session_of(profile: str | None) -> Any:
    """The process's botocore session for a profile. It keeps credentials between requests."""
    return import_extra("botocore.session", "bedrock").Session(profile=profile)


def check_profile(profile: str | None) -> None:
    """Raise `ConfigurationError` if the AWS config files cannot be read, or lack the profile."""
    from botocore.exceptions import BotoCoreError

    try:
        with _session_lock:
            session_of(profile).get_scoped_config()
    except BotoCoreError as error:
        session_of.cache_clear()  # So that the files are read again once they are mended.
        raise ConfigurationError(f"{error}. Check profile=, AWS_PROFILE and ~/.aws.") from None


def region_of(profile: str | None) -> str | None:
    """The profile's region. `Bedrock.check` reports a missing extra or profile."""
    try:
        with _session_lock:
            region: str | None = session_of(profile).get_config_variable("region")
    except Exception:
        return None
    return region


def sign(request: httpx.Request, region: str, profile: str | None, credentials: Any) -> None:
    """Add the headers of Signature Version 4. Without `credentials`, the profile's are used."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    signed = AWSRequest("POST", str(request.url), dict(request.headers), request.content)
    SigV4Auth(_current(profile, credentials), "bedrock", region).add_auth(signed)
    request.headers.update(signed.headers.items())


def _current(profile: str | None, credentials: Any) -> Any:
    try:
        if credentials is None:
            with _session_lock:
                credentials = session_of(profile).get_credentials()
        if credentials is not None:
            return credentials.get_frozen_credentials()
    except Exception as error:
        # Its text is left out, since it may quote a credential process or a token's endpoint.
        raise ProviderError(
            f"botocore could not get AWS credentials ({type(error).__name__}). "
            "Run `aws sts get-caller-identity` as the worker's user to see why.",
            Fault.TRANSIENT,
        ) from None
    raise ConfigurationError(
        "Bedrock has no credentials: give the worker an IAM role, or set AWS_PROFILE, or "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_BEARER_TOKEN_BEDROCK."
    )
