"""A copied command, run by a shell, sends the credentials that the first request had."""

import os
import subprocess
from threading import Thread

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from flask_solidloop import Provider
from flask_solidloop.admin import curl
from tests.admin.scene import KEY

SECOND = "gw-9f8e7d6c5b4a3210"
LOGIN = {"BASIC_USER": "team", "BASIC_PASSWORD": SECOND}
IN_PARAMS = {"params": {"api_key": SECOND, "search": {"api_key": KEY}}}
PARAMS = {"PARAM_API_KEY": SECOND, "PARAM_API_KEY_2": KEY}


@pytest.fixture
def server():
    """It refuses each request, and keeps what that carried."""
    received = []

    @Request.application
    def app(request):
        keys = [request.headers.get(name) for name in ("authorization", "x-api-key")]
        received.append((request.full_path, keys, request.get_data()))
        return Response("No.", 400)

    with make_server("127.0.0.1", 0, app) as web:
        Thread(target=web.serve_forever, args=[0.02]).start()
        yield f"127.0.0.1:{web.port}/v1", received
        web.shutdown()


@pytest.mark.parametrize(
    ("address", "options", "variables", "length"),
    [
        ("http://{}", {"headers": {"x-api-key": SECOND}}, {"X_API_KEY": SECOND}, 1),
        (f"http://{{}}?code={SECOND}", {}, {"CODE": SECOND}, 1),
        (f"http://team:{SECOND}@{{}}", {"api_key": None}, LOGIN, 1),
        (f"http://team:{SECOND}@{{}}", {"dialect": "anthropic"}, LOGIN, 1),
        (
            "http://{}",
            {"headers": {"authorization": f"Token {SECOND}"}},
            {"AUTHORIZATION": f"Token {SECOND}"},
            1,
        ),
        ("http://{}", IN_PARAMS, PARAMS, 1),
        ("http://{}", IN_PARAMS, PARAMS, curl.LONGEST_BODY),
    ],
)
def test_it_repeats_the_request(site, server, tmp_path, address, options, variables, length):
    host, received = server
    provider = Provider("test", base_url=address.format(host), **{"api_key": KEY} | options)
    loop = site.run(site.agent(provider=provider), '"api_key":"[redacted]" ' + "x" * length)
    event = loop.events[-1]
    command = curl.command(event, event.request)
    assert not any(secret in command + event.request for secret in (KEY, SECOND))

    (tmp_path / curl.body_file(event)).write_text(event.request)
    env = {"PATH": os.environ["PATH"], "API_KEY": KEY} | variables
    subprocess.run(["sh", "-c", command], cwd=tmp_path, env=env, capture_output=True, check=True)
    first, repeated = received
    assert repeated == first
