"""A tool's result reaches the model whole, or as an error that names its type."""

import asyncio
import json
from base64 import b64encode
from collections import namedtuple
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum, StrEnum

import pandas
import pytest
import sqlalchemy as sa
from flask import abort
from markupsafe import Markup
from pydantic import BaseModel

from flask_solidloop import CallContext, Document, HttpServer, Image, Toolset
from flask_solidloop.mcp import protocol
from flask_solidloop.testing import call, script
from tests.mcp.peer import says
from tests.mcp.test_tools import called, text

NAN, PNG = float("nan"), Image(b"png", "image/png")
Pair = namedtuple("Pair", "sku count")
Size, Colour = IntEnum("Size", "SMALL"), StrEnum("Colour", "RED")


class Mean(BaseModel):
    value: float
    label: str = ""


@dataclass
class Holder:
    held: object


def result_of(site, function):
    site.tools.tool(function, name="it")
    script(agent := site.agent(), call("it"), "Done.")
    return site.run(agent).tool_calls[0]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([Pair("tea", 2)], '[{"sku": "tea", "count": 2}]'),
        (Pair("tea", 2), '{"sku": "tea", "count": 2}'),
        ({"n": (n for n in (1, 2)), 3: (4,)}, '{"n": [1, 2], "3": [4]}'),
        ({"a": NAN, "b": Mean(value=NAN)}, '{"a": "NaN", "b": {"value": "NaN", "label": ""}}'),
        ({"\ud83d": ["\ud83d\x00"]}, '{"\ufffd": ["\ufffd\ufffd"]}'),
        ([Size.SMALL, Colour.RED, Markup("<b>"), Decimal("1.10")], '[1, "red", "<b>", "1.10"]'),
        (pandas.Series([1.5, NAN]).to_numpy(), '[1.5, "NaN"]'),
        ({"n": pandas.Series([1, 2]).sum(), "m": pandas.Series([1.5]).sum()}, '{"n": 3, "m": 1.5}'),
        ((part for part in ["Look:", PNG]), ["Look:", PNG]),
    ],
)
def test_a_result_is_whole(site, value, expected):
    assert result_of(site, lambda: value).result == expected


def test_a_query_gives_its_rows(site):
    site.add(site.Note(text="Tea."))
    made = result_of(site, lambda: site.db.session.query(site.Note.text))
    assert made.result == '[{"text": "Tea."}]'


def test_a_query_of_whole_rows_is_an_error_that_names_their_model(site):
    site.add(site.Note(text="Tea."))
    made = result_of(site, lambda: site.db.session.query(site.Note))
    assert made.is_error
    assert "A Note cannot be sent as JSON." in made.result


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (pandas.DataFrame({"n": [1, 2]}), "DataFrame"),
        (Holder([pandas.Series({"tea": 2})]), "Series"),
        (sa.select(1), "Select"),
        ({"photo": PNG}, "Image"),
        (b"\xff", "bytes"),
    ],
)
def test_what_json_cannot_carry_is_an_error_that_names_its_type(site, value, named):
    made = result_of(site, lambda: value)
    assert made.is_error
    assert f"A {named} cannot be sent as JSON." in made.error
    assert f"A {named} cannot be sent as JSON." in text(called(lambda: value))


def test_a_nan_does_not_break_the_output_schema(site):
    def mean() -> Mean:
        return Mean(value=NAN)

    result = called(mean)
    assert (result["isError"], "structuredContent" in result) == (True, False)
    assert "holds a NaN" in text(result)
    assert "holds a NaN" in result_of(site, mean).result


def test_a_return_type_takes_a_generator_and_a_lone_surrogate():
    def means() -> Iterator[Mean]:
        yield Mean.model_construct(value=1.0, label="\ud83d")

    assert json.loads(text(called(means))) == [{"value": 1, "label": "\ufffd"}]


@pytest.mark.parametrize(
    ("arguments", "told"), [((404, "No such order"), "No such order"), ((403,), "Forbidden")]
)
def test_a_4xx_is_meant_for_the_model(site, arguments, told):
    made = result_of(site, lambda: site.note("Half done.") or abort(*arguments))
    assert (made.result, made.status, site.notes()) == (told, "failed", [])


def test_a_5xx_is_not(site):
    assert "hunter2" not in result_of(site, lambda: abort(500, "hunter2")).result


@pytest.mark.parametrize(
    ("said", "structured", "expected"),
    [
        ("Found 1 order.", {"number": 7}, 'Found 1 order.\n{"number": 7}'),
        ('{ "number": 7 }', {"number": 7}, '{ "number": 7 }'),
        ("Paid.", {"result": "Paid."}, "Paid."),
    ],
)
def test_the_model_sees_structured_content_once(site, peer, said, structured, expected):
    peer.will("tools/call", says(said) | {"structuredContent": structured})
    script(agent := site.agent(mcps=[HttpServer("bank", peer.url)]), call("pay"), "Done.")
    assert site.run(agent).tool_calls[0].result == expected


def test_async_tools_share_a_connection_across_calls_and_threads(site):
    connection = []

    async def echo(reader, writer):
        while line := await reader.readline():
            writer.write(line)
        writer.close()

    @site.tools.tool
    async def ask(word: str):
        if not connection:
            server = await asyncio.start_server(echo, "127.0.0.1")
            connection.extend(await asyncio.open_connection(*server.sockets[0].getsockname()))
            server.close()
        reader, writer = connection
        writer.write(f"{word}\n".encode())
        site.note((await reader.readline()).decode().strip())
        if word == "two":
            writer.close()

    script(
        agent := site.agent(), call("ask", word="one"), "Done.", call("ask", word="two"), "Done."
    )
    site.run(agent)
    site.worker()
    site.start(agent).wait(30)
    assert site.notes() == ["one", "two"]


def test_an_async_tool_may_exit_or_defer_without_stopping_the_others(site):
    async def leave():
        raise SystemExit

    async def later(ctx: CallContext):
        ctx.defer()

    assert text(called(leave)) == "it failed with SystemExit."
    assert result_of(site, later).status == "deferred"


def test_an_outside_callers_number_arrives_with_every_digit(host):
    toolset = Toolset("shop")

    @toolset.tool
    def pay(amount: Decimal):
        return amount

    caller = host.mount(toolset)
    caller.initialize()
    message = json.dumps(
        protocol.request("tools/call", {"name": "pay", "arguments": {"amount": 0.5}})
    )
    body = message.replace("0.5", "1.234567890123456789")
    reply = caller.post(data=body, content_type="application/json").json
    assert text(reply["result"]) == "1.234567890123456789"


@pytest.mark.parametrize(
    ("data", "media_type", "expected"),
    [
        ("José,£12".encode("cp1252"), "text/csv; charset=windows-1252", "\nJosé,£12\n"),
        ("José,£12".encode("utf-16"), "text/csv", "\nJosé,£12\n"),
        ("José,£12".encode(), "application/octet-stream", "\nJosé,£12\n"),
        ("José,£12".encode(), None, "\nJosé,£12\n"),
        ("José,£12".encode("cp1252"), "text/csv", "left out: it is empty, damaged, too large or"),
        (b"PK\x03\x04", "application/zip", "left out: the model cannot read this type"),
    ],
)
def test_a_servers_text_file_is_read_by_its_mark_or_its_charset(
    site, peer, data, media_type, expected
):
    blob = {"uri": "file:///a.csv", "mimeType": media_type, "blob": b64encode(data).decode()}
    peer.will("tools/call", {"content": [{"type": "resource", "resource": blob}]})
    script(agent := site.agent(mcps=[HttpServer("bank", peer.url)]), call("pay"), "Done.")
    assert expected in site.run(agent).tool_calls[0].result


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"%PDF-1.7", Document(b"%PDF-1.7", name="scan")),
        (b"GIF89a", Image(b"GIF89a", "image/gif")),
    ],
)
def test_a_servers_file_is_known_by_its_first_bytes(site, peer, data, expected):
    blob = {"uri": "file:///scan", "mimeType": "application/octet-stream"}
    blob["blob"] = b64encode(data).decode()
    peer.will("tools/call", {"content": [{"type": "resource", "resource": blob}]})
    script(agent := site.agent(mcps=[HttpServer("bank", peer.url)]), call("pay"), "Done.")
    assert site.run(agent).tool_calls[0].result == [expected]


@pytest.mark.parametrize("name", ["a.csv", "a.yaml"])
def test_a_tools_text_file_reaches_the_model_without_its_mark(site, name):
    made = result_of(site, lambda: Document("José: £12".encode("utf-8-sig"), name=name))
    assert made.result == "José: £12"
