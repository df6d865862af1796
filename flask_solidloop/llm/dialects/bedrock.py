"""Claude on Amazon Bedrock, through InvokeModel."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

import httpx

from flask_solidloop.errors import ConfigurationError
from flask_solidloop.llm.chat import ModelRequest, Reply
from flask_solidloop.llm.dialect import JSON, OnText, Target
from flask_solidloop.llm.dialects import bedrock_credentials, bedrock_stream
from flask_solidloop.llm.dialects.cloud import (
    UNSET,
    CloudDialect,
    checked_region,
    first_set,
    import_extra,
)


class Bedrock(CloudDialect):
    """Claude on Amazon Bedrock. `dialect="bedrock"` is this, with every default.

    Args:
        region: By default `AWS_REGION`, `AWS_DEFAULT_REGION`, or the profile's.
        profile: A profile in the AWS config files. By default botocore finds the credentials.
        credentials: botocore credentials, such as `boto3.Session(...).get_credentials()`.
    """

    name = "bedrock"
    base_url_variable = "ANTHROPIC_BEDROCK_BASE_URL"
    own_hosts = re.compile(
        r"(vpce-[\w-]+\.)?bedrock-runtime(-fips)?\.[\w-]+\.((vpce\.)?amazonaws\.com|api\.aws)"
    )

    def __init__(
        self, *, region: str | None = None, profile: str | None = None, credentials: Any = None
    ) -> None:
        if credentials is not None and not hasattr(credentials, "get_frozen_credentials"):
            raise ConfigurationError("credentials= takes botocore's, from get_credentials().")
        self._given_region, self._profile, self._credentials = region, profile, credentials
        self.has_own_credentials = bool(profile or credentials)
        self.key_variables = () if self.has_own_credentials else ("AWS_BEARER_TOKEN_BEDROCK",)

    @property
    def base_url(self) -> str:  # type: ignore[override]
        return f"https://bedrock-runtime.{self._region()}.amazonaws.com"

    def url(self, target: Target) -> str:
        action = "invoke-with-response-stream" if target.stream else "invoke"
        return f"{target.base_url}/model/{quote(target.model, safe=':')}/{action}"

    def encode(self, request: ModelRequest, target: Target) -> JSON:
        # Bedrock's name for the version that `Anthropic` speaks. Older models take no later one.
        return {"anthropic_version": "bedrock-2023-05-31"} | super().encode(request, target)

    def adapt(self, body: JSON, headers: dict[str, str]) -> JSON:
        body = super().adapt(body, headers)
        body.pop("stream", None)
        # Bedrock reads these two from the body only.
        moved: JSON = {}
        named = [beta.strip() for beta in headers.pop("anthropic-beta", "").split(",")]
        if any(named):
            betas = [*body.pop("anthropic_beta", ()), *filter(None, named)]
            moved["anthropic_beta"] = list(dict.fromkeys(betas))
        if user_profile := headers.pop("anthropic-user-profile-id", None):
            moved["user_profile_id"] = user_profile
        return moved | body

    def check(self, *, signs_in: bool) -> None:
        import_extra("botocore", self.name)
        if signs_in and self._credentials is None:
            bedrock_credentials.check_profile(self._profile)
        if self._region() == UNSET:
            raise ConfigurationError(
                "Bedrock has no region: set AWS_REGION, or pass dialect=Bedrock(region=...)."
            )

    def sign_in(self, request: httpx.Request) -> None:
        bedrock_credentials.sign(request, self._region(), self._profile, self._credentials)

    def unframe(self, response: httpx.Response, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return bedrock_stream.as_server_sent_events(response, chunks)

    # A reply names the model without the "global." or "us." that decides its price, so both
    # readers drop that name, and the provider's own is stored.
    def decode(self, body: JSON) -> Reply:
        return replace(super().decode(body), model=None)

    def decode_stream(self, events: Iterator[JSON], on_text: OnText) -> Reply:
        return replace(super().decode_stream(events, on_text), model=None)

    def _region(self) -> str:
        region = first_set(self._given_region, "AWS_REGION", "AWS_DEFAULT_REGION")
        return checked_region(region or bedrock_credentials.region_of(self._profile))
