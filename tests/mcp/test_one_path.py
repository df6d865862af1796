"""An agent in this process and a client over HTTP reach the same `deliver`."""

import pytest
from pydantic import BaseModel

from flask_solidloop import (
    CallContext,
    HttpServer,
    Image,
    McpError,
    McpServer,
    Prompt,
    Tool,
    ToolError,
    Toolset,
)
from flask_solidloop.mcp import protocol
from flask_solidloop.mcp.client import Client
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.servers import as_server
from flask_solidloop.testing import call, script
from tests.mcp.host import listening


class Order(BaseModel):
    number: int
    note: str


class Shop(Toolset):
    """It has a tool and a prompt for each caller, and a `deliver` with ideas of its own."""

    def available_tools(self, ctx):
        return [*super().available_tools(ctx), Tool(lambda: "Hi.", name=f"greet_{ctx.principal}")]

    def available_prompts(self, ctx):
        return [Prompt(lambda topic: f"Tell {ctx.principal} of {topic}.", name="tell")]

    def deliver(self, message, ctx):
        match protocol.member(message, "params").get("name"):
            case "cached":
                return self.result(message, {"content": [{"type": "text", "text": "As before."}]})
            case "limited":
                return self.error(message, -32000, "Try again tomorrow.")
            case "broken":
                raise KeyError("a secret")
        return super().deliver(message, ctx)


shop = Shop("shop")
for name in ["cached", "limited", "broken"]:
    shop.tool(lambda: pytest.fail("deliver let it through"), name=name)
shop.tool(lambda: ["A cat:", Image(b"png", "image/png")], name="photo")
shop.tool(lambda: None, name="nothing")
shop.resource("shop://orders/{number}")(lambda number: {"number": number})


@shop.tool
async def find(number: int, note: str = "") -> Order:
    if number == 0:
        raise ToolError("There is no order 0.")
    return Order(number=100 // (number - 1), note=note)


CALLS = [
    ("find", {"number": 2, "note": "Größe\u2028🙂"}, '{"number": 100, "note": "Größe\u2028🙂"}'),
    ("find", {"number": 0}, "There is no order 0."),
    ("find", {"number": 1}, "find failed with ZeroDivisionError."),
    ("find", {}, "Invalid arguments:"),
    ("photo", {}, "A cat:"),
    ("nothing", {}, ""),
    ("greet_ada", {}, "Hi."),
    ("greet_bob", {}, "There is no tool 'greet_bob'."),
    ("cached", {}, "As before."),
    ("limited", {}, "Try again tomorrow."),
    ("broken", {}, "broken failed with KeyError."),
]
REQUESTS = [
    (Client.list_tools,),
    (Client.list_prompts,),
    (Client.list_resources,),
    (Client.get_prompt, "tell", {"topic": "tea"}),
    (Client.get_prompt, "tell", {}),
    (Client.get_prompt, "missing", {}),
    (Client.read_resource, "shop://orders/7"),
    *[(Client.call_tool, OfferedTool(name, name), arguments) for name, arguments, _ in CALLS],
]


@pytest.fixture
def ways(site):
    site.app.register_blueprint(shop.blueprint(auth=lambda token, request: token))
    url = site.enter_context(listening(site.app))
    return {
        "in_process": McpServer("shop", shop),
        "modern": HttpServer("shop", url, token="ada"),
        "legacy": HttpServer("shop", url, token="ada", initialize_params={"capabilities": {}}),
    }


def answer(client, method, *arguments):
    try:
        result = method(client, *arguments)
    except McpError as error:
        return error.code, str(error)
    envelope = ["resultType", "ttlMs", "cacheScope", "_meta"]
    return result if isinstance(result, list) else {k: result[k] for k in result.keys() - envelope}


def test_every_request_gets_the_same_answer_in_process_and_over_http(ways):
    clients = [
        Client(as_server(way), CallContext(principal="ada"), [].append) for way in ways.values()
    ]
    for request in REQUESTS:
        local, modern, legacy = (answer(client, *request) for client in clients)
        assert local == modern == legacy, request
    assert [client.state.era for client in clients[1:]] == ["modern", "legacy"]


@pytest.mark.parametrize("way", ["in_process", "modern", "legacy"])
def test_the_model_is_told_the_same_either_way(site, ways, way):
    agent = site.agent(mcps=[ways[way]], mcp_principal="ada")
    script(agent, [call(name, **arguments) for name, arguments, _ in CALLS], "Done.")
    loop = site.run(agent)
    results = [message for message in loop.messages if message.role == "tool"]
    for result, (_, _, expected) in zip(results, CALLS, strict=True):
        assert expected in result.text
    assert results[4].content == ["A cat:", Image(b"png", "image/png")]
    assert [n for n, made in enumerate(loop.tool_calls) if made.is_error] == [1, 2, 3, 7, 9, 10]
