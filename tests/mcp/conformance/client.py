"""Takes our client through a scenario of the conformance suite, against its mock server."""

import traceback

import httpx
from werkzeug import Request, Response

from flask_solidloop import CallContext, HttpServer, OAuth
from flask_solidloop.engine.oauth import tokens_for
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.context import dispatch_state
from flask_solidloop.mcp.questions import Asking
from flask_solidloop.mcp.server_errors import AuthorizationRequired
from flask_solidloop.mcp.servers import as_server

PRINCIPAL = "the suite's user"
DEFAULTS = {
    "message": "mock: Test client default value handling - please accept with defaults",
    "value": {},
}


def scenario_runner(site):
    """A WSGI app for `relay.py`. It answers with nothing, or with what went wrong."""
    site.app.register_blueprint(site.solidloop.oauth_blueprint(principal=lambda: PRINCIPAL))

    @Request.application
    def run(request):
        try:
            with site.app.app_context():
                Scenario(site.app, **request.json).run()
        except Exception:
            return Response(traceback.format_exc())
        return Response()

    return run


class Scenario:
    def __init__(self, app, name, url, given):
        self.app, self.name, self.given = app, name, given
        own = {key: given.get(key) for key in ("client_id", "client_secret")}
        oauth = OAuth(**own, machine=name == "auth/client-credentials-basic")
        server = HttpServer(
            "mock", url, oauth=oauth if name.startswith("auth/") else None, questions=True
        )
        self.ctx = CallContext()
        dispatch_state(self.ctx).tokens_for = lambda server: tokens_for(PRINCIPAL, server)
        # One scenario fails a call that is given up, so it gets a loop's second, with the answer.
        dispatch_state(self.ctx).answers = [DEFAULTS] if name.startswith("elicitation-") else []
        self.client = Client(as_server(server), self.ctx, log=lambda record: None)

    def run(self):
        client = self.client
        state, listed = self.until_done(client.connect)
        tools = {tool.remote_name: tool for tool in client.server.offer(listed)}
        for call in self.given.get("toolCalls") or sample_calls(tools):
            client.server.argument_errors(tools[call["name"]], call["arguments"], self.ctx)
            self.until_done(client.call_tool, tools[call["name"]], call["arguments"])
        for prompt in client.list_prompts() if "prompts" in state.capabilities else ():
            client.get_prompt(prompt["name"])
        for resource in client.list_resources() if "resources" in state.capabilities else ():
            client.read_resource(resource["uri"])

    def until_done(self, request, *arguments):
        """Where a loop would wait, it does what the person would, and repeats the request."""
        for _ in range(10):
            try:
                return request(*arguments)
            except AuthorizationRequired as required:
                self.connect(required.waitlist.split()[1])
            except Asking as asking:
                filled = samples_for(asking.question.schema)
                given = {"message": asking.question.message, "value": filled}
                dispatch_state(self.ctx).answers = [*asking.answers, given]
        raise AssertionError("The server keeps asking.")

    def connect(self, key):
        # That scenario expects this address as the client's id. Only the test client goes there.
        is_cimd = self.name == "auth/basic-cimd"
        site = "https://conformance-test.local" if is_cimd else "http://localhost"
        browser = self.app.test_client()
        sign_in = browser.get(f"{site}/{key}").location
        page = browser.get(httpx.get(sign_in, timeout=60).headers["location"])
        assert page.status_code == 200, page.text


def sample_calls(tools):
    # One scenario wants a listed schema sent back, as its only argument of type object.
    first = next((tool.input_schema for tool in tools.values()), {})
    return [
        {"name": name, "arguments": samples_for(tool.input_schema, object=first)}
        for name, tool in tools.items()
    ]


def samples_for(schema, **samples):
    samples |= {"number": 2, "integer": 2, "string": "text", "boolean": True}
    return {
        key: samples.get(each.get("type")) for key, each in schema.get("properties", {}).items()
    }
