"""The least that an outside MCP client does."""

import httpx

HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}


def call_tool(url, authorization, name, **arguments):
    """Returns the JSON-RPC reply."""
    headers = {"Authorization": authorization, "Accept": "application/json, text/event-stream"}
    with httpx.Client(headers=headers, timeout=60) as client:

        def ask(method, params):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            return client.post(url, json=message).raise_for_status()

        client.headers["Mcp-Session-Id"] = ask("initialize", HELLO).headers["Mcp-Session-Id"]
        return ask("tools/call", {"name": name, "arguments": arguments}).json()
