"""What the conformance suite runs as a client, with the address of its mock server."""

import json
import os
import sys

from flask_solidloop.mcp.servers import as_server

# Left to run, the elicitation scenario waits a minute for an answer that never comes.
if os.environ["MCP_CONFORMANCE_SCENARIO"].startswith(("auth/", "elicitation-")):
    sys.exit("This client does neither OAuth nor elicitation.")

from flask_solidloop import CallContext, HttpServer
from flask_solidloop.mcp.client import Client

client = Client(as_server(HttpServer("mock", sys.argv[1])), CallContext(), log=lambda record: None)
state, listed = client.connect()
offers = state.capabilities
tools = {tool.remote_name: tool for tool in client.server.offer(listed)}

calls = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls")
if calls is None:
    samples = {"number": 2, "integer": 2, "string": "text", "boolean": True}
    # One scenario wants a listed schema sent back, as its only argument of type object.
    samples["object"] = next((tool.input_schema for tool in tools.values()), {})
    calls = [
        {
            "name": name,
            "arguments": {
                key: samples.get(schema.get("type"))
                for key, schema in tool.input_schema.get("properties", {}).items()
            },
        }
        for name, tool in tools.items()
    ]
for call in calls:
    client.server.argument_errors(tools[call["name"]], call["arguments"], CallContext())
    client.call_tool(tools[call["name"]], call["arguments"])

for prompt in client.list_prompts() if "prompts" in offers else ():
    client.get_prompt(prompt["name"])
for resource in client.list_resources() if "resources" in offers else ():
    client.read_resource(resource["uri"])
