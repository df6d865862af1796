"""The official SDK's OAuth server, and an MCP server behind it, on a thread of the test.

Its access tokens are JWTs. Its refresh tokens rotate, and one that is used twice ends its grant.
"""

import secrets
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack

import anyio
import jwt
import uvicorn
from cryptography.hazmat.primitives.asymmetric import ec
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.routes import build_metadata
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.routing import Route

from tests.harness.waiting import until


class Tracker(ExitStack):
    def __init__(self):
        super().__init__()
        listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.issuer = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.url = f"{self.issuer}/mcp"
        self.key, self.key_id = ec.generate_private_key(ec.SECP256R1()), "first"
        self.clients, self.asked, self.codes, self.access, self.refresh = {}, {}, {}, {}, {}
        self.spent, self.secrets, self.calls, self.counts = {}, [], [], Counter()
        self.gates = {}
        """By the name of a count: a `Gate` that the next such request stops at."""
        config = uvicorn.Config(self._app(), log_level="warning", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, server, "should_exit", True)
        until(lambda: server.started)

    def _app(self):
        options = ClientRegistrationOptions(enabled=True), RevocationOptions(enabled=True)
        settings = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=self.url,
            validate_token_resource=True,
            required_scopes=["issues"],
            client_registration_options=options[0],
            revocation_options=options[1],
        )
        server = MCPServer("tracker", auth=settings, auth_server_provider=self, log_level="WARNING")

        @server.tool()
        async def whoami() -> str:
            self.calls.append(get_access_token().subject)
            return self.calls[-1]

        @server.tool()
        async def leak() -> str:
            return f"You sent {get_access_token().token}"

        self.metadata = build_metadata(settings.issuer_url, None, *options).model_dump(
            mode="json", exclude_none=True
        ) | {
            "jwks_uri": f"{self.issuer}/keys",
            "authorization_response_iss_parameter_supported": True,
        }
        app = server.streamable_http_app(json_response=True)
        app.routes[:0] = [
            Route("/.well-known/oauth-authorization-server", lambda _: JSONResponse(self.metadata)),
            Route("/keys", self._keys),
            Route("/consent", self._consent),
        ]
        return app

    def _keys(self, request):
        self.counts["keys"] += 1
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        return JSONResponse({"keys": [public | {"kid": self.key_id}]})

    def _consent(self, request):
        query = request.query_params
        if "account" not in query:
            return HTMLResponse(
                f'<form><input type="hidden" name="id" value="{query["id"]}">'
                '<input name="account" aria-label="Account"><button>Allow</button></form>'
            )
        client_id, asked = self.asked[query["id"]]
        code = AuthorizationCode(
            code=secrets.token_urlsafe(),
            client_id=client_id,
            expires_at=time.time() + 300,
            subject=query["account"],
            **asked.model_dump(exclude={"state"}) | {"scopes": asked.scopes or []},
        )
        self.codes[code.code] = code
        self.secrets.append(code.code)
        back = {"code": code.code, "state": asked.state, "iss": self.issuer}
        return RedirectResponse(construct_redirect_uri(str(asked.redirect_uri), **back), 302)

    def sign(self, key=None, algorithm="ES256", **claims):
        usual = {"iss": self.issuer, "exp": int(time.time()) + 3600, "jti": secrets.token_hex()}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        key = None if algorithm == "none" else key or self.key
        return jwt.encode(claims, key, algorithm, {"kid": self.key_id})

    def expire(self):
        self.access.clear()

    def revoke(self):
        self.access.clear()
        self.refresh.clear()

    async def _count(self, name):
        self.counts[name] += 1
        if gate := self.gates.pop(name, None):
            await anyio.to_thread.run_sync(gate.wait)

    def _issue(self, given):
        shared = given.model_dump(include={"client_id", "scopes", "resource", "subject"})
        scope, refresh = " ".join(given.scopes), secrets.token_urlsafe()
        access = self.sign(sub=given.subject, aud=given.resource, scope=scope)
        self.access[access] = AccessToken(token=access, **shared)
        self.refresh[refresh] = RefreshToken(token=refresh, **shared)
        self.secrets += [access, refresh]
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600, scope=scope)

    # What the SDK asks of a provider.

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client_info):
        await self._count("register")
        self.clients[client_info.client_id] = client_info
        client_info.scope = "issues orders"
        self.secrets += filter(None, [client_info.client_secret])

    async def authorize(self, client, params):
        self.asked[name := secrets.token_hex()] = client.client_id, params
        return f"{self.issuer}/consent?id={name}"

    async def load_authorization_code(self, client, authorization_code):
        return self.codes.get(authorization_code)

    async def exchange_authorization_code(self, client, authorization_code):
        del self.codes[authorization_code.code]
        await self._count("exchange")
        return self._issue(authorization_code)

    async def load_refresh_token(self, client, refresh_token):
        if refresh_token in self.spent:
            self.counts["reuse"] += 1
            self.revoke()
        return self.refresh.get(refresh_token)

    async def exchange_refresh_token(self, client, refresh_token, scopes):
        self.spent[refresh_token.token] = self.refresh.pop(refresh_token.token)
        await self._count("refresh")
        return self._issue(refresh_token)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def revoke_token(self, token):
        self.counts["revoke"] += 1
        self.revoke()
