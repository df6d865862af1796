"""Our requests to Bedrock and Vertex, beside the official SDK's."""

import json
from datetime import datetime
from decimal import Decimal

import httpx
import pytest
from anthropic import AnthropicBedrock, AnthropicVertex, omit

from flask_solidloop import (
    Bedrock,
    Call,
    ChatMessage,
    ConfigurationError,
    Image,
    Provider,
    Reply,
    Usage,
    Vertex,
)
from flask_solidloop.llm.provider_errors import Fault, ModelNotFound, ProviderError
from flask_solidloop.testing import Script
from tests.llm import oracles
from tests.llm.asking import ask, failure, http_sent, result, sent, tool, turn_of, user

each_cloud = pytest.mark.parametrize("cloud", ["bedrock", "vertex"])

ARN = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-5"
VERSIONS = {"bedrock": "bedrock-2023-05-31", "vertex": "vertex-2023-10-16"}
CALL = Call("toolu_1", "find", '{"city": "Zürich"}')
HISTORY = [
    user(["Où? 🌍", Image(b"\x89PNG\r\n\x1a\n", "image/png")]),
    ChatMessage("assistant", "Looking.", tool_calls=(CALL,)),
    result(CALL),
]
FIELDS = {"system": "Be brief.", "tools": [tool("find", city={"type": "string"})]}


def compare(gateway, sdk, provider, **first_keys):
    """Send one conversation through us and through the SDK, and compare what arrives."""
    gateway.says("Ours.", "Theirs.")
    assert ask(provider, *HISTORY, **FIELDS).content == "Ours."

    options = {"stream": provider.stream, "params": provider.params}
    body = sent(Provider(provider.model, dialect="anthropic", **options), *HISTORY, **FIELDS)
    body = first_keys | {"anthropic_version": VERSIONS[provider.dialect.name]} | body
    telemetry = [name for name in sdk.default_headers if name.lower().startswith("x-stainless")]
    telemetry += ["x-stainless-retry-count", "x-stainless-timeout", "x-stainless-read-timeout"]
    headers = dict.fromkeys(telemetry, omit) | {"accept-encoding": "identity"} | provider.headers
    with sdk:
        sdk.post("/v1/messages", body=body, cast_to=bytes, options={"headers": headers})

    ours, theirs = gateway.requests
    assert (ours.url.raw_path, ours.content) == (theirs.url.raw_path, theirs.content)
    unsigned = {"user-agent": None, "connection": None}
    assert dict(ours.headers) | unsigned == dict(theirs.headers) | unsigned
    return ours


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("model", ["us.anthropic.claude-sonnet-4-5-20250929-v1:0", ARN])
def test_a_signed_request_is_the_sdks(monkeypatch, gateway, tokens, model, stream):
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: datetime(2026, 1, 2, 3, 4, 5))
    keys = {"ACCESS_KEY_ID": "AKID", "SECRET_ACCESS_KEY": "secret", "SESSION_TOKEN": "session"}
    for name, value in keys.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    provider = Provider(
        model,
        dialect="bedrock",
        stream=stream,
        params={"cache_control": None, "anthropic_beta": ["one"]},
        headers={"anthropic-beta": "two, one", "anthropic-user-profile-id": "u1", "x-team": "a"},
    )
    sdk = AnthropicBedrock(
        aws_access_key="AKID", aws_secret_key="secret", aws_session_token="session"
    )
    ours = compare(gateway, sdk, provider, anthropic_beta=None, user_profile_id="u1")

    scope = "AWS4-HMAC-SHA256 Credential=AKID/20260102/eu-west-1/bedrock/aws4_request"
    assert ours.headers["authorization"].startswith(scope)
    assert json.loads(ours.content)["anthropic_beta"] == ["one", "two"]


def test_a_request_with_a_bedrock_api_key_is_the_sdks(monkeypatch, gateway, tokens):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    provider = Provider("m", dialect="bedrock", params={"cache_control": None})
    ours = compare(gateway, AnthropicBedrock(), provider)
    assert (ours.headers["authorization"], tokens.issued) == ("Bearer bedrock-key", 0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_to_vertex_is_the_sdks(monkeypatch, gateway, tokens, stream):
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "example.com:shop")
    provider = Provider(
        "claude-sonnet-4-5@20250929",
        dialect="vertex",
        stream=stream,
        params={"cache_control": None},
        headers={"anthropic-beta": "one,two"},
    )
    compare(gateway, AnthropicVertex(access_token="token-1-hush-0123456789"), provider)


@pytest.mark.parametrize("region", ["global", "us", "eu", "europe-west1", "us-east-1"])
def test_each_regions_address_is_the_sdks(region):
    for dialect, sdk in [
        (Bedrock(region=region), AnthropicBedrock(aws_region=region, api_key="key")),
        (Vertex(region=region), AnthropicVertex(region=region, access_token="token")),
    ]:
        with sdk:
            url = http_sent(Provider("m", dialect=dialect)).url
            assert str(url).startswith(str(sdk.base_url).rstrip("/") + "/")
            assert dialect.own_hosts.fullmatch(url.host)


@pytest.mark.parametrize("cloud", [Bedrock, Vertex])
def test_a_region_cannot_name_another_host(cloud):
    with pytest.raises(ConfigurationError, match="no region's name"):
        http_sent(Provider("m", dialect=cloud(region="shop.test/")))


@each_cloud
def test_the_cache_breakpoint_is_on_the_last_block_only(cloud):
    provider = Provider("m", dialect=cloud, params={"cache_control": {"ttl": "1h"}})
    body = sent(provider, *HISTORY, **FIELDS)

    marker = {"type": "ephemeral", "ttl": "1h"}
    assert list(body)[-1] == "messages"
    assert body["messages"][-1]["content"][-1]["cache_control"] == marker
    assert body["system"][0]["cache_control"] == body["tools"][0]["cache_control"] == marker
    assert json.dumps(body).count("cache_control") == 3
    del body["anthropic_version"]
    oracles.validate("anthropic", body | {"model": "m"})


@each_cloud
@pytest.mark.parametrize(("strategies", "count"), [(None, 1), (["anthropic_signed"], 1), ([], 0)])
def test_signed_thinking_goes_back(gateway, cloud, strategies, count):
    provider = gateway.provider(named(cloud), stream=False)
    gateway.says(Reply(content="Yes.", reasoning="Hm."))
    turn = turn_of(ask(provider))
    body = sent(provider, user(), turn, user(), reasoning_strategies=strategies)
    assert json.dumps(body).count('"signature"') == count


def named(cloud):
    return Bedrock(region="us-east-1") if cloud == "bedrock" else Vertex(region="eu", project="p")


@pytest.mark.parametrize(
    ("cloud", "model", "dollars", "window"),
    [
        ("bedrock", "global.anthropic.claude-sonnet-4-5-20250929-v1:0", "0.003", 200_000),
        ("bedrock", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "0.0033", 200_000),
        ("bedrock", ARN, "0.0022", 1_000_000),
        ("vertex", "claude-sonnet-4-5@20250929", "0.003", 200_000),
        ("vertex", "claude-sonnet-5", "0.002", 1_000_000),
    ],
)
@pytest.mark.parametrize("base_url", [None, "https://gateway.shop.test"])
def test_a_turn_has_the_clouds_price(cloud, model, dollars, window, base_url):
    provider = Provider(model, dialect=cloud, base_url=base_url)
    # Both clouds answer with Anthropic's own name for the model.
    own_name = "claude-sonnet-4-5-20250929" if "4-5" in model else "claude-sonnet-5"
    reply = ask(provider, transport=Script(Reply("Hi.", model=own_name, usage=Usage(1000, 0))))
    assert (provider.cost(reply.usage, reply.model), provider.window) == (Decimal(dollars), window)


@pytest.mark.parametrize(
    ("status", "words", "kind", "fault"),
    [
        (429, "Too many tokens, please wait before trying again.", ProviderError, Fault.TRANSIENT),
        (400, "Input is too long for requested model.", ProviderError, Fault.OVERFLOW),
        (400, "The provided model identifier is invalid.", ModelNotFound, Fault.PERMANENT),
        (403, "You don't have access to the model with this ID.", ModelNotFound, Fault.PERMANENT),
        (
            404,
            "This model version has reached the end of its life.",
            ModelNotFound,
            Fault.PERMANENT,
        ),
        (400, "Its use with on-demand throughput isn't supported.", ModelNotFound, Fault.PERMANENT),
    ],
)
def test_bedrocks_errors_are_sorted(gateway, status, words, kind, fault):
    gateway.says(httpx.Response(status, json={"Message": words}))
    error = failure(gateway.provider(named("bedrock")))
    assert (type(error), error.fault) == (kind, fault)
    assert str(error).startswith(f"HTTP {status}: {words}")
