"""Claude on Google Cloud's Vertex AI, through rawPredict."""

from __future__ import annotations

import re
from typing import Any
from urllib.parse import quote

import httpx

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest
from flask_solidloop.llm.dialect import JSON, Target
from flask_solidloop.llm.dialects import vertex_credentials
from flask_solidloop.llm.dialects.cloud import (
    UNSET,
    CloudDialect,
    checked_region,
    first_set,
    import_extra,
)

_HOSTS = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
_NO_PROJECT = (
    "Vertex has no project: set ANTHROPIC_VERTEX_PROJECT_ID, or pass dialect=Vertex(project=...)."
)


class Vertex(CloudDialect):
    """Claude on Google Cloud's Vertex AI. `dialect="vertex"` is this, with every default.

    Args:
        region: Such as "global", "eu" or "us-east5". By default `CLOUD_ML_REGION`.
        project: By default `ANTHROPIC_VERTEX_PROJECT_ID`, `GOOGLE_CLOUD_PROJECT`, or that of the
            credentials.
        credentials: google-auth credentials. By default the application default credentials.
    """

    name = "vertex"
    base_url_variable = "ANTHROPIC_VERTEX_BASE_URL"
    own_hosts = re.compile(r"([\w-]+-)?aiplatform(\.\w+\.rep|-\w+\.p)?\.googleapis\.com")

    def __init__(
        self, *, region: str | None = None, project: str | None = None, credentials: Any = None
    ) -> None:
        if credentials is not None and not hasattr(credentials, "refresh"):
            raise ConfigurationError("credentials= takes a Credentials object of google-auth.")
        self._given_region, self._given_project, self._credentials = region, project, credentials
        self.has_own_credentials = credentials is not None

    @property
    def base_url(self) -> str:  # type: ignore[override]
        region = self._region()
        return f"https://{_HOSTS.get(region, f'{region}-aiplatform')}.googleapis.com/v1"

    def url(self, target: Target) -> str:
        action = "streamRawPredict" if target.stream else "rawPredict"
        return (
            f"{target.base_url}/projects/{_segment(self._project() or UNSET)}"
            f"/locations/{self._region()}"
            f"/publishers/anthropic/models/{_segment(target.model)}:{action}"
        )

    def encode(self, request: ModelRequest, target: Target) -> JSON:
        # Vertex's name for the version that `Anthropic` speaks.
        return {"anthropic_version": "vertex-2023-10-16"} | super().encode(request, target)

    def check(self, *, signs_in: bool) -> None:
        if signs_in:
            import_extra("google.auth.transport.requests", self.name)
        if self._region() == UNSET:
            raise ConfigurationError(
                'Vertex has no region: set CLOUD_ML_REGION, such as to "global", or pass '
                "dialect=Vertex(region=...)."
            )
        # The default credentials may know the project, but finding them can take the network.
        if not self._project() and (self.has_own_credentials or not signs_in):
            raise ConfigurationError(_NO_PROJECT)

    def sign_in(self, request: httpx.Request) -> None:
        token, default_project = vertex_credentials.token_and_project(self._credentials)
        request.headers["authorization"] = f"Bearer {token}"
        if not self._project():
            if not default_project:
                raise ConfigurationError(_NO_PROJECT)
            found = f"/projects/{_segment(default_project)}/"
            request.url = httpx.URL(str(request.url).replace(f"/projects/{UNSET}/", found))

    def _region(self) -> str:
        return checked_region(first_set(self._given_region, "CLOUD_ML_REGION"))

    def _project(self) -> str | None:
        named = first_set(
            self._given_project, "ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"
        )
        return named or getattr(self._credentials, "project_id", None)


def _segment(name: str) -> str:
    return quote(str(name), safe=":@")
