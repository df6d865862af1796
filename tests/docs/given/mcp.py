# ruff: noqa: F821

from types import SimpleNamespace
from typing import Literal  # noqa: F401

from tests.mcp.host import Caller

app.config.update(MCP_SECRET="a-secret", BANK_URL="https://bank.test/mcp", FILES_COMMAND="files")
orders.resource("orders://policy")(lambda: "Thirty days.")
bus = SimpleNamespace(
    is_connected=True, request=lambda topic, message: orders.deliver(message, CallContext())
)


@orders.tool
def find_order(number: int):
    return db.session.get(Order, number).status


def customer_with_key(token):
    return Customer.query.filter_by(email=token).first()


def bank_token_of(principal):
    return "a-token"


def check():
    shipped = [{"type": "text", "text": "shipped"}]
    assert result["content"] == shipped
    assert "Answer by this policy: Thirty days." in "".join(e.request for e in loop.events)
    for path, token in [("/mcp/orders", "a-secret"), ("/mcp/my-orders", customer.email)]:
        assert Caller(app.test_client(), path, token).call("find_order", number=1001)["content"]
    ref, typed = {"type": "ref/prompt", "name": "complain"}, {"name": "number", "value": "10"}
    caller = Caller(app.test_client(), "/mcp/my-orders", customer.email)
    completed = caller.modern("completion/complete", ref=ref, argument=typed).json["result"]
    assert completed["completion"]["values"] == ["1001"]

    Support.mcps = [warehouse]
    script(Support, call("warehouse_find_order", number=1001), "Shipped.")
    asked = Support.start("Where is it?")
    db.session.commit()
    assert asked.wait().tool_calls[0].result == "shipped"
