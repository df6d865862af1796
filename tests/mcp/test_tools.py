"""A function as a tool: its schemas, its arguments and its results."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from flask_solidloop import CallContext, ConfigurationError, Document, Image, ToolError, Toolset
from flask_solidloop.mcp import protocol


class Line(BaseModel):
    sku: str
    price: Decimal


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


def ask(toolset, method, **params):
    return toolset.deliver(protocol.request(method, params), CallContext(principal="ada"))


def holding(function, **options):
    toolset = Toolset("shop")
    toolset.tool(function, **{"name": "it", **options})
    return toolset


def listing(function, **options):
    return ask(holding(function, **options), "tools/list")["result"]["tools"][0]


def called(function, arguments=None, **options):
    toolset = holding(function, **options)
    return ask(toolset, "tools/call", name="it", arguments=arguments)["result"]


def text(result):
    [block] = result["content"]
    return block["text"]


def test_the_schema_comes_from_the_hints():
    def ship(
        number: int,
        ctx: CallContext,
        boxes: Annotated[int, Field(ge=1, description="How many.")] = 1,
        by: Literal["air", "sea"] = "sea",
        on: date | None = None,
    ):
        """Ship an order."""

    assert listing(ship) == {
        "name": "it",
        "description": "Ship an order.",
        "inputSchema": {
            "type": "object",
            "additionalProperties": False,
            "required": ["number"],
            "properties": {
                "number": {"type": "integer"},
                "boxes": {
                    "type": "integer",
                    "minimum": 1,
                    "default": 1,
                    "description": "How many.",
                },
                "by": {"type": "string", "enum": ["air", "sea"], "default": "sea"},
                "on": {
                    "anyOf": [{"type": "string", "format": "date"}, {"type": "null"}],
                    "default": None,
                },
            },
        },
    }


@pytest.mark.parametrize(
    "notes",
    [
        "Args:\n    number: On the receipt.",
        "Args:\n    number (int): On the receipt.",
        "Parameters\n----------\nnumber : int\n    On the receipt.",
        ":param number: On the receipt.",
    ],
)
def test_a_docstring_of_any_style_describes_the_arguments(notes):
    def find(number: int): ...

    find.__doc__ = f"Find an order.\n\nEven an old one.\n\n{notes}\n"
    listed = listing(find)
    assert listed["description"] == "Find an order.\n\nEven an old one."
    assert listed["inputSchema"]["properties"]["number"]["description"] == "On the receipt."


def test_arguments_arrive_as_their_types():
    seen = []

    def ship(number: "int", lines: list[Line], speed: Speed, json: date, ctx: "CallContext"):
        seen.extend([number, lines, speed, json, ctx.principal])

    lines = [{"sku": "tea", "price": "1.10"}]
    called(ship, {"number": "7", "lines": lines, "speed": "fast", "json": "2026-01-31"})
    assert seen == [7, [Line(sku="tea", price="1.10")], Speed.FAST, date(2026, 1, 31), "ada"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({}, ["number", "amount"]),
        ({"number": "seven", "amount": 1}, ["number"]),
        ({"number": 7, "amount": "NaN"}, ["amount"]),
        ({"number": 7, "amount": 1, "ctx": {"principal": "root"}}, ["ctx"]),
        ([7, 1], ["arguments"]),
    ],
)
def test_bad_arguments_are_named_and_the_tool_does_not_run(arguments, named):
    def refund(number: int, amount: float, ctx: CallContext):
        pytest.fail("it ran")

    result = called(refund, arguments)
    headline, *problems = text(result).splitlines()
    assert (result["isError"], headline) == (True, "Invalid arguments:")
    assert [problem[2:].partition(":")[0] for problem in problems] == named


def test_a_given_schema_is_listed_and_enforced():
    schema = {"type": "object", "properties": {"n": {"maximum": 3}}, "required": ["n"]}

    def echo(**arguments):
        return arguments

    assert listing(echo, input_schema=schema)["inputSchema"] == schema
    assert text(called(echo, {"n": 3}, input_schema=schema)) == '{"n": 3}'
    assert "n: 4 is greater than" in text(called(echo, {"n": 4}, input_schema=schema))


def test_async_functions_partials_and_methods_are_tools():
    async def double(n: int):
        await asyncio.sleep(0)
        return 2 * n

    class Till:
        def times(self, factor: int, n: int):
            return factor * n

    assert text(called(double, {"n": 2})) == "4"
    assert text(called(Till().times, {"factor": 3, "n": 2})) == "6"
    assert text(called(partial(Till().times, 5), {"n": 2})) == "10"


def test_the_decorator_returns_the_function_and_lists_its_annotations():
    toolset = Toolset("shop")

    @toolset.tool(title="Stock", read_only=True, open_world=False)
    def stock():
        return 3

    [listed] = ask(toolset, "tools/list")["result"]["tools"]
    assert (stock(), listed["name"], listed["title"]) == (3, "stock", "Stock")
    assert listed["annotations"] == {"readOnlyHint": True, "openWorldHint": False}


@dataclass
class Point:
    x: int


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Größe\x00", "Größe\ufffd"),
        (False, "false"),
        ([], "[]"),
        (Decimal("1.10"), "1.10"),
        ({"on": date(2026, 1, 31), "by": Speed.FAST}, '{"on": "2026-01-31", "by": "fast"}'),
        ([Point(1)], '[{"x": 1}]'),
        ((n for n in range(2)), "[0, 1]"),
    ],
)
def test_a_result_becomes_text(value, expected):
    assert text(called(lambda: value)) == expected


def test_attachments_become_content_blocks():
    parts = ["Look:", Image(b"png", "image/png"), Document(b"pdf", name="a b.pdf")]

    def show() -> list[str | Image | Document]:
        return parts

    resource = {"uri": "attachment:///a%20b.pdf", "mimeType": "application/pdf", "blob": "cGRm"}
    assert called(show)["content"] == [
        {"type": "text", "text": "Look:"},
        {"type": "image", "data": "cG5n", "mimeType": "image/png"},
        {"type": "resource", "resource": resource},
    ]


ROW = SimpleNamespace(sku="tea", price=Decimal("1.10"), margin="secret")


def test_a_return_type_gives_an_output_schema_and_picks_a_rows_fields():
    def line() -> Line:
        return ROW

    result = called(line)
    assert listing(line)["outputSchema"]["required"] == ["sku", "price"]
    assert result["structuredContent"] == {"sku": "tea", "price": "1.10"}
    assert json.loads(text(result)) == result["structuredContent"]


@pytest.mark.parametrize(
    ("returns", "value", "expected"),
    [
        (list[Line], [ROW], '[{"sku": "tea", "price": "1.10"}]'),
        (Line | None, vars(ROW), '{"sku": "tea", "price": "1.10"}'),
        (Line | str, "Sold out.", "Sold out."),
    ],
)
def test_a_model_inside_the_return_type_picks_the_fields_too(returns, value, expected):
    def lines() -> returns:
        return value

    result = called(lines)
    assert text(result) == expected
    assert "structuredContent" not in result
    assert "outputSchema" not in listing(lines)


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ToolError("No such order."), "No such order."),
        (KeyError("password=hunter2"), "it failed with KeyError."),
        (SystemExit(1), "it failed with SystemExit."),
    ],
)
def test_only_a_tool_errors_text_reaches_the_caller(error, told):
    def failing() -> Line:
        raise error

    assert called(failing) == {"content": [{"type": "text", "text": told}], "isError": True}


def takes_a_row(row: SimpleNamespace): ...
def takes_the_unknown(order: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("function", "options", "fix"),
    [
        (lambda: 1, {"requires_aproval": True}, "Did you mean 'requires_approval'"),
        (lambda: 1, {"if_interrupted": "Retry"}, "Did you mean 'retry'"),
        (lambda: 1, {"timeout": 0}, "seconds above 0"),
        (lambda: 1, {"name": "find order"}, "cannot name a tool"),
        (lambda: 1, {"input_schema": {"type": "array"}}, '"type": "object"'),
        (lambda: 1, {"input_schema": {"required": "n"}}, r"invalid at \$.required"),
        (lambda *numbers: 1, {}, r"Remove its \*args"),
        (takes_a_row, {}, "JSON cannot carry"),
        (takes_the_unknown, {}, "Define or import"),
        ("find", {}, r"name='find'"),
    ],
)
def test_a_mistake_is_refused_at_import_with_its_fix(function, options, fix):
    with pytest.raises(ConfigurationError, match=fix):
        holding(function, **options)


def test_a_name_is_taken_once():
    with pytest.raises(ConfigurationError, match="already has the tool 'it'"):
        holding(lambda: 1).tool(lambda: 2, name="it")
