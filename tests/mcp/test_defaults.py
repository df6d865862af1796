"""The defaults that are written into a call when it waits for approval."""

import json
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr

from flask_solidloop import CallContext, HttpServer
from flask_solidloop.llm.arguments import as_text, parse_arguments
from flask_solidloop.mcp.offers import OfferedTool
from flask_solidloop.mcp.servers import as_server
from tests.mcp.test_tools import holding


def filled(function, arguments):
    server = as_server(holding(function))
    return server.with_defaults(OfferedTool("it", "it"), arguments, CallContext())


@dataclass
class Box:
    size: int = 1
    tags: list[str] = field(default_factory=list)


def test_defaults_are_filled_in_at_every_depth():
    numbers = count(7)

    class Line(BaseModel):
        sku: str
        price: Decimal = Field(Decimal("1.10"), alias="unitPrice")

    def pay(
        lines: dict[str, list[Line]],
        box: Box,
        reference: Annotated[int, Field(default_factory=lambda: next(numbers))],
        currency: str = "EUR",
        memo: str | None = None,
    ): ...

    given = {"lines": {"a": [{"sku": "tea"}, {"sku": "jam", "unitPrice": 2}]}, "box": "{}"}
    assert filled(pay, given) == {
        "lines": {"a": [{"sku": "tea", "unitPrice": "1.10"}, {"sku": "jam", "unitPrice": 2}]},
        "box": {"size": 1, "tags": []},
        "reference": 7,
        "currency": "EUR",
        "memo": None,
    }


@pytest.mark.filterwarnings("ignore:Default value")
def test_a_default_that_would_not_come_back_the_same_is_left_out():
    def pay(
        count: int = None,  # noqa: RUF013
        most: float = float("inf"),
        key: SecretStr = SecretStr("hunter2"),  # noqa: B008
        cents: Annotated[int, AfterValidator(lambda dollars: dollars * 100)] = 5,
        marker=object(),  # noqa: B008
        currency: str = "EUR",
    ): ...

    assert filled(pay, {}) == {"currency": "EUR"}


def test_a_partial_update_does_not_gain_nulls():
    class Changes(BaseModel):
        name: str | None = None
        email: str | None = None

    def update(changes: Changes): ...

    assert filled(update, {"changes": {"name": "Ada"}}) == {"changes": {"name": "Ada"}}


def test_a_remote_tool_gets_the_defaults_of_its_schema():
    def kind(name, **more):
        return {"properties": {"kind": {"const": name}, **more}}

    schema = {
        "$defs": {"Line": {"properties": {"count": {"default": 1}, "memo": {"default": None}}}},
        "properties": {
            "lines": {"items": {"$ref": "#/$defs/Line"}},
            "by": {"anyOf": [kind("card", cvc={"default": 0}), kind("wire", days={"default": 2})]},
            "currency": {"default": "EUR"},
            "limit": {"type": "integer", "default": None},
        },
    }
    server = as_server(HttpServer("bank", "http://bank.test"))
    tool = OfferedTool("it", "it", "", schema)
    given = {"lines": [{}, {"count": 3}], "by": {"kind": "wire"}}
    assert server.with_defaults(tool, given, CallContext()) == {
        "lines": [{"count": 1}, {"count": 3}],
        "by": {"kind": "wire", "days": 2},
        "currency": "EUR",
    }


def test_stored_arguments_keep_every_digit():
    text = '{"a": [1.234567890123456789, 1e999, 0.1], "b": 123456789012345678901234567890}'
    arguments = deepcopy(parse_arguments(text))
    assert as_text(arguments) == text
    assert json.loads(json.dumps(arguments, allow_nan=False))["a"][0] == 1.2345678901234567
    assert arguments != parse_arguments(text.replace("789,", "788,"))
