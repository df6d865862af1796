"""Gets access tokens from the Google credentials that google-auth finds and refreshes."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.provider_errors import Fault, ProviderError

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_fetch_lock = threading.Lock()
"""So that one thread fetches a token, and the others that need one wait for it."""


@cache
def default_credentials() -> tuple[Any, str | None]:
    """The application default credentials and their project, found once in each process."""
    import google.auth

    return google.auth.default(scopes=[_SCOPE])


def token_and_project(credentials: Any) -> tuple[str, str | None]:
    """A current access token. With no `credentials`, the default ones' token and project."""
    from google.auth.exceptions import DefaultCredentialsError
    from google.auth.transport.requests import Request

    project = None
    try:
        with _fetch_lock:
            if credentials is None:
                credentials, project = default_credentials()
            if not credentials.valid:
                credentials.refresh(Request())
            return credentials.token, project
    except DefaultCredentialsError:
        raise ConfigurationError(
            "Vertex has no credentials: give the worker a service account, set "
            "GOOGLE_APPLICATION_CREDENTIALS to a valid file, or run "
            "`gcloud auth application-default login`."
        ) from None
    except Exception as error:
        # Its text is left out, since it quotes the token endpoint's answer.
        raise ProviderError(
            f"google-auth could not get an access token ({type(error).__name__}). Run `gcloud auth "
            "application-default print-access-token` as the worker's user to see why.",
            Fault.TRANSIENT,
        ) from None
