"""Keeps the clouds' libraries away from real credentials, metadata services and hosts."""

import json
import os
import socket
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from flask import Flask

from demo_app.services import serve
from flask_solidloop.llm.dialects.bedrock_credentials import session_of
from flask_solidloop.llm.dialects.vertex_credentials import default_credentials

PREFIXES = ("AWS_", "ANTHROPIC_", "AZURE_", "CLOUD_ML_", "GCLOUD_", "GOOGLE_", "IDENTITY_", "MSI_")


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(PREFIXES) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "CLOUDSDK_CONFIG":
        monkeypatch.setenv(name, str(tmp_path / name))
    # google-auth reads its NO_GCE_CHECK only once, when it is imported.
    monkeypatch.setattr("google.auth.compute_engine._metadata.is_on_gce", lambda *_, **__: False)

    others, resolve = [], socket.getaddrinfo

    def loopback_only(host, *args, **options):
        if host not in ("127.0.0.1", "localhost"):
            others.append(host)
            raise socket.gaierror(f"A test may not reach {host}.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    yield
    session_of.cache_clear()
    default_credentials.cache_clear()
    assert others == []


class TokenServer:
    """Issues numbered tokens, in one answer that has the fields of all three clouds."""

    def __init__(self):
        self.issued, self.lifetime, self.is_down = 0, 7200, False

    def answer(self):
        if self.is_down:
            return {"error": "invalid_grant", "error_description": "for hush-0123456789"}, 400
        self.issued += 1
        token = f"token-{self.issued}-hush-0123456789"
        expiry = datetime.now(UTC) + timedelta(seconds=self.lifetime)
        return {
            "access_token": token,
            "expires_in": self.lifetime,
            "expires_on": int(expiry.timestamp()),
            "AccessKeyId": "ASIA0123456789EXAMPLE",
            "SecretAccessKey": "secret-hush-0123456789",
            "Token": token,
            "Expiration": expiry.isoformat(),
        }


@pytest.fixture(scope="session")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


@pytest.fixture
def tokens(monkeypatch, tmp_path, gateway, private_key):
    """Each cloud's environment, with credentials from a `TokenServer` and a model at `gateway`."""
    server, app = TokenServer(), Flask(__name__)
    app.add_url_rule("/token", view_func=server.answer, methods=["GET", "POST"])
    with serve(app, port=0) as address:
        account = {
            "type": "service_account",
            "project_id": "of-the-account",
            "client_email": "worker@shop.test",
            "private_key": private_key,
            "token_uri": f"{address}/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        for name, value in {
            "AWS_REGION": "eu-west-1",
            "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{address}/token",
            "ANTHROPIC_BEDROCK_BASE_URL": gateway.url,
            "CLOUD_ML_REGION": "us-east5",
            "GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "account.json"),
            "ANTHROPIC_VERTEX_BASE_URL": f"{gateway.url}/v1",
            "IDENTITY_ENDPOINT": f"{address}/token",
            "IDENTITY_HEADER": "only-for-tests",
        }.items():
            monkeypatch.setenv(name, value)
        yield server
