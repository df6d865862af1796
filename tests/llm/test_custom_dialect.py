"""The dialect in docs/dialects.md, as it stands on the page."""

import json

import httpx
import pytest

from flask_solidloop import ConfigurationError, Dialect, Fault, Image, Provider
from tests.docs.pages import blocks
from tests.llm.asking import failure, sent, stream, through_retries, user


@pytest.fixture
def acme(site):
    names = {"solidloop": site.solidloop, "orders": site.tools, "__name__": "example"}
    [example] = blocks("docs/dialects.md", "python")
    exec(example.compile(), names)
    return names["Acme"]()


def test_it_runs_a_loop_with_tools_reasoning_and_retries(site, gateway, acme):
    @site.tools.tool(name="orders/find")
    def find(number: int) -> str:
        return f"Order {number} has shipped."

    asked = ["c1", "orders_find", '{"number": 7}']
    counts = {"read": 10, "written": 2}
    gateway.says(
        httpx.Response(200, json={"text": "", "calls": [asked], "seal": "abc", **counts}),
        stream({"piece": "It"}),
        stream({"piece": "It has "}, {"piece": "shipped."}, counts),
    )
    agent = site.agent(provider=gateway.provider(acme, api_key="acme-key"))
    loop = through_retries(site, site.run(agent))

    assert (loop.output, sum(m.tokens_total for m in loop.messages)) == ("It has shipped.", 24)
    assert loop.messages[-1].meta["reasoning_carried"]["messages"] == 1
    last = gateway.requests[-1]
    assert (last.url.path, last.headers["authorization"]) == ("/chat", "Bearer acme-key")
    assert json.loads(last.content)["turns"] == [
        {"from": "user", "text": "Hello"},
        {"from": "assistant", "text": "", "calls": [asked], "seal": "abc"},
        {"from": "tool", "text": "Order 7 has shipped.", "call": "c1", "failed": False},
    ]


def test_what_it_cannot_send_or_read_fails_the_loop_in_words(site, gateway, acme):
    agent = site.agent(provider=gateway.provider(acme))
    loop = site.run(agent, [Image(b"x", "image/png")])
    assert (loop.reason, loop.error) == ("provider_error", "Acme takes no images or documents.")

    gateway.says(httpx.Response(200, json={"status": "up"}))
    error = failure(agent.provider, user())
    assert error.fault is Fault.PERMANENT
    assert "not in the 'acme' dialect (KeyError: 'text')" in str(error)


def test_a_dialect_without_a_name_is_refused():
    class Nameless(Dialect):
        url = encode = decode = None

    with pytest.raises(ConfigurationError, match="Nameless needs a name"):
        sent(Provider("m", dialect=Nameless()))
