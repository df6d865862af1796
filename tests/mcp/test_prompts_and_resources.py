import pytest

from flask_solidloop import CallContext, ConfigurationError, Image, Toolset
from tests.mcp.test_tools import ask

shop = Toolset("shop")


@shop.prompt
async def apologise(number: int, ctx: CallContext, tone: str = "warm"):
    """Write an apology.

    Args:
        number: The order.
    """
    return [f"Be {tone} about {number + 1}.", {"role": "assistant", "content": ctx.principal}]


@shop.resource("shop://orders/{number}")
def order(number: int):
    """One order."""
    return {"number": number} if number < 100 else None


@shop.resource("shop://orders/latest", media_type="text/markdown")
def latest():
    return "# Order 99"


@shop.resource("shop://logo")
def logo():
    return Image(b"png", "image/png")


@shop.resource("shop://files/{+path}")
def file(path: str):
    return path


def test_a_prompt_lists_its_arguments():
    assert ask(shop, "prompts/list")["result"]["prompts"] == [
        {
            "name": "apologise",
            "description": "Write an apology.",
            "arguments": [
                {"name": "number", "required": True, "description": "The order."},
                {"name": "tone", "required": False},
            ],
        }
    ]


def test_a_prompt_gets_typed_arguments_and_writes_messages():
    result = ask(shop, "prompts/get", name="apologise", arguments={"number": "6"})["result"]
    assert [(m["role"], m["content"]["text"]) for m in result["messages"]] == [
        ("user", "Be warm about 7."),
        ("assistant", "ada"),
    ]


@pytest.mark.parametrize(
    ("name", "told"), [("apologise", "number: Field required"), ("thank", "Known: apologise.")]
)
def test_a_wrong_prompt_request_says_why(name, told):
    error = ask(shop, "prompts/get", name=name)["error"]
    assert error["code"] == -32602
    assert told in error["message"]


def test_resources_and_templates_are_listed_apart():
    resources = ask(shop, "resources/list")["result"]["resources"]
    templates = ask(shop, "resources/templates/list")["result"]["resourceTemplates"]
    assert [each["uri"] for each in resources] == ["shop://orders/latest", "shop://logo"]
    assert [each["name"] for each in templates] == ["order", "file"]


@pytest.mark.parametrize(
    ("uri", "contents"),
    [
        ("shop://orders/7", {"mimeType": "application/json", "text": '{"number": 7}'}),
        ("shop://orders/latest", {"mimeType": "text/markdown", "text": "# Order 99"}),
        ("shop://logo", {"mimeType": "image/png", "blob": "cG5n"}),
        ("shop://files/a/b%20c", {"mimeType": "text/plain", "text": "a/b c"}),
    ],
)
def test_a_resource_is_read(uri, contents):
    assert ask(shop, "resources/read", uri=uri)["result"]["contents"] == [{"uri": uri} | contents]


@pytest.mark.parametrize(
    "path",
    ["orders/100", "orders/1/2", "orders/1%2F2", "files/../a", "files/%2e%2e/a", "files//a", "x"],
)
def test_what_is_missing_or_leaves_its_folder_is_not_found(path):
    assert ask(shop, "resources/read", uri=f"shop://{path}")["error"]["code"] == -32002


def test_a_template_must_name_the_parameters():
    with pytest.raises(ConfigurationError, match="Write each parameter in the URI"):
        Toolset("shop").resource("shop://orders/{id}")(order)
