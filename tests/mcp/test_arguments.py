"""Arguments reach a tool as they were sent, or the call is refused."""

import json
from dataclasses import dataclass
from decimal import Decimal
from functools import partial, update_wrapper
from typing import Annotated

import pytest
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from flask_solidloop import Call, HttpServer
from flask_solidloop.testing import script
from tests.mcp.peer import tool
from tests.mcp.test_tools import ask, holding

LONG = "1.234567890123456789"


class Filter(BaseModel):
    status: str | None = None


class Limit(BaseModel):
    amount: Decimal = Decimal(0)
    share: float = 0


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    where: Filter | None = None


@dataclass
class Span:
    days: int = 0


class Keys(TypedDict, total=False):
    status: str


def called_with(site, text, **settings):
    agent = site.agent(**settings)
    script(agent, Call("", "it", text), "Done.")
    return site.run(agent).tool_calls[0]


def taking(site, annotation):
    seen = []

    def it(value: annotation):
        seen.append(value)

    site.tools.tool(it)
    return seen


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (Decimal, LONG, Decimal(LONG)),
        (Decimal, "123456789012345678901234567890", Decimal("123456789012345678901234567890")),
        (list[Limit], f'[{{"amount": {LONG}}}]', [Limit(amount=Decimal(LONG))]),
        (int, "9007199254740993.0", 9007199254740993),
        (float, LONG, float(LONG)),
        (Filter, json.dumps('{"status": "draft"}'), Filter(status="draft")),
        (list[Decimal] | None, f'"[{LONG}]"', [Decimal(LONG)]),
        (str | dict, '"{}"', "{}"),
        (Open, '{"colour": "red"}', Open(colour="red")),
        (dict[str, int], '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_arrives_as_it_was_sent(site, annotation, text, expected):
    seen = taking(site, annotation)
    called_with(site, f'{{"value": {text}}}')
    assert seen == [expected]


@pytest.mark.parametrize(
    ("annotation", "text", "named"),
    [
        (Filter, '{"state": "draft"}', "value.state"),
        (dict[str, list[Filter]], '{"a": [{"state": "draft"}]}', "value.a.0.state"),
        (Span, '{"weeks": 1}', "value.weeks"),
        (Keys, '{"state": "draft"}', "value.state"),
        (Open, '{"colour": "red", "where": {"state": "draft"}}', "value.where.state"),
        (Filter | Span, '{"status": 7}', "status"),
        (Limit, '{"share": 1e999}', "value.share"),
        (Limit, '{"share": "NaN"}', "value.share"),
        (float, "1e-999", "value"),
        (dict, '{"a": 1e99999999999999999999}', "value.a"),
        (dict, f'{{"a": {LONG}}}', "value.a"),
        (int, "1.00000000000000000001", "value"),
    ],
)
def test_a_value_that_would_change_is_refused(site, annotation, text, named):
    seen = taking(site, annotation)
    made = called_with(site, f'{{"value": {text}}}')
    assert seen == []
    assert made.result.startswith("Invalid arguments:")
    assert f"{named}:" in made.result


def test_a_parameter_goes_by_its_alias(site):
    @site.tools.tool
    def it(start: Annotated[str, Field(alias="from")], end: str = Field("Rome", alias="to")):
        return f"{start} to {end}"

    assert called_with(site, '{"from": "Oslo", "to": "Bern"}').result == "Oslo to Bern"


def test_a_remote_server_gets_every_digit_and_an_object_that_came_as_a_string(site, peer):
    peer.tools = [tool("it", inputSchema={"properties": {"where": {"type": "object"}}})]
    made = called_with(
        site, f'{{"amount": {LONG}, "where": "{{}}"}}', mcps=[HttpServer("bank", peer.url)]
    )
    assert made.status == "completed"
    assert f'"arguments":{{"amount":{LONG},"where":{{}}}}'.encode() in peer.bodies[-1]


def search(tenant: str, query: str = ""):
    return f"{query} of {tenant}"


def search_any(**filters):
    return f"{filters.get('query')} of {filters['tenant']}"


@pytest.mark.parametrize(
    "bound",
    [
        partial(search, tenant="ours"),
        partial(search_any, tenant="ours"),
        update_wrapper(partial(search, tenant="ours"), search),
        update_wrapper(partial(search, "ours"), search),
    ],
)
@pytest.mark.parametrize(
    ("text", "result"),
    [('{"query": "tea"}', "tea of ours"), ('{"tenant": "theirs"}', "- tenant: Extra inputs")],
)
def test_the_model_cannot_set_what_a_partial_has_fixed(site, bound, text, result):
    site.tools.tool(bound, name="it")
    made = called_with(site, text)
    assert result in made.result
    assert "tenant" not in made.loop.mcp_sessions[0].tools[0].input_schema["properties"]


def test_nor_can_the_caller_of_a_prompt_or_a_resource():
    toolset, bound = holding(search), partial(search, tenant="ours")
    toolset.prompt(bound, name="find")
    assert "error" in ask(toolset, "prompts/get", name="find", arguments={"tenant": "theirs"})
    with pytest.raises(Exception, match="differ from the parameters"):
        toolset.resource("shop://{tenant}/{query}")(bound)
