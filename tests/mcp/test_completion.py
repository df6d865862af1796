"""Completion of prompts' arguments and resources' variables."""

import asyncio
from enum import Enum
from itertools import count
from typing import Literal

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import PromptReference, ResourceTemplateReference

from flask_solidloop import ConfigurationError, Toolset
from tests.mcp.host import SECRET

shop = Toolset("shop")
PROMPT = {"type": "ref/prompt", "name": "reply"}


class Region(Enum):
    NORTH = "north"
    NORTH_EAST = "north-east"
    EAST = "east"


def numbers(typed, arguments, ctx):
    return (f"{ctx.principal} {arguments.get('tone')} {typed}{n}" for n in count())


@shop.prompt(complete={"number": numbers})
def reply(
    number: str,
    tone: Literal["polite", "firm"] = "polite",
    region: Region | None = None,
    stars: Literal[1, 2] = 1,
    urgent: bool = False,
    note: str = "",
):
    return f"{tone} {region} {stars} {urgent}"


@shop.resource("shop://depots/{region}")
def depots(region: Region):
    return region.name


def complete(caller, name, typed="", ref=PROMPT, **params):
    argument = {"name": name, "value": typed}
    return caller.modern("completion/complete", ref=ref, argument=argument, **params).json


@pytest.mark.parametrize(
    ("name", "typed", "values"),
    [
        ("tone", "", ["polite", "firm"]),
        ("tone", " PO", ["polite"]),
        ("region", "east", ["east", "north-east"]),
        ("stars", "", ["1", "2"]),
        ("urgent", "t", ["true"]),
        ("note", "", []),
        ("unknown", "", []),
    ],
)
def test_values_come_from_the_type_hint_and_are_accepted(host, name, typed, values):
    caller = host.mount(shop)
    completion = complete(caller, name, typed)["result"]["completion"]
    assert completion == {"values": values, "total": len(values), "hasMore": False}
    for value in values:
        got = caller.modern("prompts/get", name="reply", arguments={"number": "7", name: value})
        assert "result" in got.json, got.json


def test_a_function_gets_the_caller_and_is_read_only_so_far(host):
    context = {"arguments": {"tone": "firm"}}
    completion = complete(host.mount(shop), "number", "7", context=context)["result"]["completion"]
    assert (completion["values"][0], len(completion["values"])) == ("bearer_token firm 70", 100)
    assert completion["hasMore"]


def test_what_the_caller_cannot_get_is_not_completed(host):
    class Closed(Toolset):
        def available_prompts(self, ctx):
            return []

    closed = Closed("closed")
    closed.prompt(reply)
    caller, other = host.mount(closed), host.mount(shop, "/shop")
    for ref in PROMPT, {"type": "ref/resource", "uri": "shop://none"}, {"type": "ref/prompt"}, None:
        assert complete(caller, "tone", ref=ref)["error"]["code"] == -32602
    assert complete(other, "tone", None)["error"]["code"] == -32602


def test_a_mistake_is_named():
    with pytest.raises(ConfigurationError, match="Did you mean 'number'"):
        Toolset("a").prompt(reply, complete={"numbr": numbers})
    with pytest.raises(ConfigurationError, match=r"\(typed, arguments, ctx\)"):
        Toolset("a").prompt(reply, complete={"number": ["1"]})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_completes(host, mode):
    host.mount(shop)
    url = f"{host.listen()}/mcp"

    async def use(*refs):
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {SECRET}"}, timeout=60) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            found = [await client.complete(ref, {"name": "region", "value": "n"}) for ref in refs]
            return [each.completion.values for each in found]

    refs = PromptReference(name="reply"), ResourceTemplateReference(uri="shop://depots/{region}")
    assert asyncio.run(use(*refs)) == [["north", "north-east"]] * 2
