"""The clouds' credentials: found, refreshed, missing, and never shown."""

import logging
import os
import re
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import google.oauth2.credentials
import httpx
import pytest
from azure.identity import ManagedIdentityCredential, get_bearer_token_provider
from botocore.credentials import Credentials
from openai import AzureOpenAI

from flask_solidloop import Bedrock, Budget, ConfigurationError, Fault, Provider, Vertex
from flask_solidloop.admin import curl
from flask_solidloop.llm.dialects.bedrock_credentials import session_of
from flask_solidloop.testing import Script, call, run_jobs, script
from tests.docs.pages import ROOT
from tests.llm.asking import ask, failure, through_retries
from tests.llm.test_keys import everything_stored
from tests.operations.test_doctor import doctor, invoke

each_cloud = pytest.mark.parametrize("cloud", ["bedrock", "vertex"])
with_azure = pytest.mark.parametrize("cloud", ["bedrock", "vertex", "azure"])

SECRET = "hush-0123456789"


@pytest.fixture
def entra(tokens):
    with ManagedIdentityCredential() as identity:
        yield get_bearer_token_provider(identity, "https://cognitiveservices.azure.com/.default")


@pytest.fixture
def provider(cloud, gateway, entra, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    if cloud == "azure":
        return Provider("m", base_url=f"{gateway.url}/openai/v1", api_key=entra)
    return Provider("m", dialect=cloud)


def token_in(request):
    header = request.headers.get("x-amz-security-token") or request.headers["authorization"]
    return header.removeprefix("Bearer ").removesuffix(f"-{SECRET}")


@with_azure
def test_a_token_is_kept_until_it_is_about_to_expire(gateway, tokens, provider):
    gateway.says(*"abc")
    tokens.lifetime = 5
    ask(provider)
    tokens.lifetime, short_lived = 7200, tokens.issued
    ask(provider)
    ask(provider)
    numbers = short_lived, short_lived + 1, short_lived + 1
    assert [token_in(each) for each in gateway.requests] == [f"token-{n}" for n in numbers]


@each_cloud
def test_many_threads_and_dialects_share_one_token(gateway, tokens, cloud):
    gateway.says(*"abcdefgh")
    dialect = {"bedrock": Bedrock, "vertex": Vertex}[cloud]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, [Provider("m", dialect=dialect()) for _ in range(8)]))
    assert (len(gateway.requests), tokens.issued) == (8, 1)


@with_azure
def test_a_failed_refresh_is_retried_and_not_quoted(site, gateway, tokens, provider):
    tokens.is_down = True
    error = failure(provider)
    assert error.fault is Fault.TRANSIENT
    assert SECRET not in "".join(traceback.format_exception(error))

    loop = site.run(site.agent(provider=provider))
    assert loop.waiting_for == "retry"
    tokens.is_down = False
    gateway.says("Hi.")
    assert through_retries(site, loop).output == "Hi."


@with_azure
def test_no_credential_is_stored_logged_or_in_the_curl_command(site, gateway, provider, caplog):
    caplog.set_level(logging.INFO)

    def echo(_):
        """AWS answers a wrong signature with the request as it saw it."""
        heard = "\n".join(f"{name}:{value}" for name, value in gateway.requests[-1].headers.items())
        return httpx.Response(403, json={"message": heard})

    gateway.says(call("look"), echo)
    loop = site.run(site.agent(provider=provider))

    assert "HTTP 403" in loop.error
    assert "[redacted]" in loop.error
    assert "No key was sent" not in loop.error
    secrets = [SECRET, *(each.headers["authorization"][-20:] for each in gateway.requests)]
    events = [each for each in loop.events if each.kind == "model"]
    commands = "".join(curl.command(each, each.request) for each in events)
    assert commands.count("Bearer $API_KEY") == 2
    bodies = "".join(each.request + each.response for each in events)
    for place in everything_stored(site), bodies, commands, caplog.text, repr(vars(provider)):
        assert not [secret for secret in secrets if secret in place]


@each_cloud
def test_credentials_from_the_environment_never_go_to_an_address_in_code(
    monkeypatch, gateway, tokens, cloud
):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", SECRET)
    gateway.says("Hi.")
    ask(gateway.provider(cloud))
    assert ("authorization" in gateway.requests[0].headers, tokens.issued) == (False, 0)


@pytest.mark.parametrize(
    ("cloud", "host", "is_signed"),
    [
        ("bedrock", "vpce-01-ab.bedrock-runtime.eu-west-1.vpce.amazonaws.com", True),
        ("bedrock", "bedrock-runtime-fips.us-east-1.amazonaws.com", True),
        ("bedrock", "abc.execute-api.eu-west-1.amazonaws.com", False),
        ("bedrock", "bedrock-runtime.eu-west-1.amazonaws.com.shop.test", False),
        ("vertex", "us-east5-aiplatform.googleapis.com", True),
        ("vertex", "aiplatform.googleapis.com.shop.test", False),
    ],
)
def test_they_do_go_to_the_clouds_own_endpoints(monkeypatch, tokens, cloud, host, is_signed):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "shop")
    model = Script("Hi.")
    ask(Provider("m", dialect=cloud, base_url=f"https://{host}", transport=model))
    assert ("authorization" in model.http_requests[0].headers) == is_signed


def test_credentials_named_in_code_win_and_go_to_any_address(monkeypatch, gateway, tokens):
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", SECRET)
    monkeypatch.delenv("AWS_REGION")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        "[profile shop]\nregion=ap-south-1\naws_access_key_id=SHOP\naws_secret_access_key=s\n"
    )
    gateway.says(*"abc")
    ask(Provider("m", dialect=Bedrock(profile="shop")))
    ask(gateway.provider(Bedrock(region="us-west-2", credentials=Credentials("OWN", "s"))))
    ask(
        gateway.provider(
            Vertex(project="p", credentials=google.oauth2.credentials.Credentials("t"))
        )
    )

    profile, own, vertex = (each.headers["authorization"] for each in gateway.requests)
    assert re.search(r"=SHOP/\d+/ap-south-1/", profile)
    assert re.search(r"=OWN/\d+/us-west-2/", own)
    assert (vertex, tokens.issued) == ("Bearer t", 0)


def test_the_project_is_by_default_that_of_the_credentials(gateway, tokens):
    gateway.says("Hi.")
    ask(Provider("m", dialect="vertex"))
    assert gateway.requests[0].url.path.startswith("/v1/projects/of-the-account/locations/us-east5")


@pytest.mark.parametrize(
    ("cloud", "variable", "fix"),
    [
        ("bedrock", "AWS_REGION", "set AWS_REGION"),
        ("bedrock", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "set AWS_PROFILE"),
        ("vertex", "CLOUD_ML_REGION", "set CLOUD_ML_REGION"),
        ("vertex", "GOOGLE_APPLICATION_CREDENTIALS", "application-default login"),
    ],
)
def test_what_is_missing_is_named_and_the_loop_resumes(site, gateway, provider, variable, fix):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(variable)
        loop = site.run(site.agent(provider=provider))
    assert (loop.status, gateway.requests) == ("failed", [])
    assert fix in loop.error

    session_of.cache_clear()  # As the restart does that a new environment takes.
    gateway.says("Hi.")
    site.commit(loop.resume())
    run_jobs()
    assert loop.output == "Hi."


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Provider("m", dialect=Bedrock(profile="shpo")), r"\(shpo\) could not be found"),
        (lambda: Provider("m", dialect=Vertex(region="eu"), api_key="t"), "has no project"),
        (lambda: Bedrock(credentials=SECRET), "takes botocore's"),
        (lambda: Vertex(credentials={"private_key": SECRET}), "takes a Credentials object"),
    ],
)
def test_a_wrong_setting_is_named(make, fix):
    with pytest.raises(ConfigurationError, match=fix):
        make().check()


@with_azure
def test_doctor_fetches_no_credentials_until_it_is_online(site, gateway, tokens, provider):
    site.agent(provider=provider)
    assert (doctor(site.app, "agents"), tokens.issued) == (["ok: Support: m."], 0)

    gateway.says(call("get_weather", city="Paris"))
    assert "m (Support) called a tool." in invoke(site.app, "agents", "--online").stdout


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("cloud", ["bedrock", "vertex", "azure"])
def test_a_script_needs_no_credentials_region_or_project(site, cloud, stream):
    def entra():
        raise AssertionError("A token was fetched.")

    azure = {"base_url": "https://shop.openai.azure.com/openai/v1", "api_key": entra}
    options = azure if cloud == "azure" else {"dialect": cloud}
    provider = Provider("claude-sonnet-5", stream=stream, **options)
    agent = site.agent(provider=provider, budget=Budget(cost=1))
    script(agent, call("look"), "Done.")
    loop = site.run(agent)
    assert (loop.output, loop.cost > 0) == ("Done.", True)


def test_the_libraries_are_optional():
    program = """
import sys
import flask_solidloop.testing
from flask_solidloop import ConfigurationError, Provider
from tests.llm.asking import sent

assert not {"botocore", "google.auth"} & set(sys.modules)
sys.modules["botocore"] = sys.modules["google"] = None
for cloud in "bedrock", "vertex":
    assert sent(Provider("m", dialect=cloud))["messages"]
    try:
        Provider("m", dialect=cloud).check()
    except ConfigurationError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    assert re.findall(r'install "flask-solidloop\[(\w+)\]"', output) == ["bedrock", "vertex"]


def test_a_request_to_azure_goes_where_the_sdks_does_with_its_token(gateway, entra):
    gateway.says("Ours.", "Theirs.")
    address = f"{gateway.url}/openai/deployments/m?api-version=2024-10-21"
    ask(Provider("m", base_url=address, api_key=entra))
    with AzureOpenAI(
        azure_endpoint=gateway.url, api_version="2024-10-21", azure_ad_token_provider=entra
    ) as sdk:
        sdk.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])

    ours, theirs = gateway.requests
    assert (ours.url, token_in(ours)) == (theirs.url, token_in(theirs))
    assert ours.headers["authorization"] == theirs.headers["authorization"]
