"""Principals' tokens for servers that use OAuth, and the consent that loops wait for.

All modules but `waiters` and `principals` need the extra, and are imported on first use.
"""

from flask_solidloop.engine.runtime import current_runtime
from flask_solidloop.mcp.oauth.channel import ProtectedServer, TokenSource


def tokens_for(principal: object, server: ProtectedServer) -> TokenSource:
    from flask_solidloop.engine.oauth.tokens import StoredTokens

    return StoredTokens(current_runtime(), principal, server)
