"""Browses a loop's MCP server and calls it, as the loop's principal and in the visitor's name."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, cast

from flask import request

from flask_solidloop.admin import forms
from flask_solidloop.admin.blueprint import ID, pages
from flask_solidloop.admin.rendering import db, found, record, render, visitor
from flask_solidloop.admin.selects import WHOLE
from flask_solidloop.admin.views.details import latest_events
from flask_solidloop.engine.api.host_mcp_client import HostMcpClient
from flask_solidloop.engine.runtime import failures
from flask_solidloop.errors import ToolError
from flask_solidloop.mcp.protocol import Json, member
from flask_solidloop.mcp.server_errors import McpError, McpFault
from flask_solidloop.store.models import Loop, McpSession
from flask_solidloop.store.verb_protocol import verbs


@pages.get(f"/servers/<{ID}:session_id>", right="debug")
def server(session_id: int) -> str:
    session = found(McpSession, session_id)
    return render(
        "server.html",
        this=session,
        its_loop=found(Loop, session.loop_id),
        tools=[(tool, forms.fields_of(tool.input_schema)) for tool in session.tools],
        events=latest_events(loop=session.loop_id, server=session_id),
    )


@pages.post(f"/servers/<{ID}:session_id>/tools", right="debug")
def call_tool(session_id: int) -> str:
    session, name = found(McpSession, session_id), forms.typed("name")
    # By name, since a tool's row is written anew whenever its loop reopens.
    tool = next((each for each in session.tools if each.name == name), None)
    arguments = forms.arguments_for(tool.input_schema if tool else {})
    what = f"called {name[:100]}"
    return _answer(session, what, lambda requests: requests.call_tool(name, arguments))


@pages.post(f"/servers/<{ID}:session_id>/prompts", right="debug")
def get_prompt(session_id: int) -> str:
    session = found(McpSession, session_id)
    given = (key for key in request.form if key.startswith("field.") and request.form[key])
    arguments = {key.removeprefix("field."): forms.typed(key) for key in given}

    def ask(requests: HostMcpClient) -> Json:
        with requests.client() as client:
            return client.get_prompt(forms.typed("name"), arguments)

    return _answer(session, "got a prompt", ask)


@pages.post(f"/servers/<{ID}:session_id>/resources", right="debug")
def read_resource(session_id: int) -> str:
    def ask(requests: HostMcpClient) -> Json:
        with requests.client() as client:
            return client.read_resource(forms.typed("uri").strip())

    return _answer(found(McpSession, session_id), "read a resource", ask)


@pages.post(f"/servers/<{ID}:session_id>/offers", right="debug")
def offers(session_id: int) -> str:
    """List the server's prompts and resources. It is a POST, since it is sent and logged."""
    session = found(McpSession, session_id)

    def ask(requests: HostMcpClient) -> Json:
        with requests.client() as client:
            prompts, resources = client.list_prompts(), client.list_resources()
            with suppress(McpError):  # Many servers with resources lack this method.
                resources += client.list_resource_templates()
        return {"prompts": [(p, _prompt_fields(p)) for p in prompts], "resources": resources}

    return _answer(
        session, "listed prompts and resources", ask, "offers.html", session_id=session_id
    )


def _answer(
    session: McpSession,
    what: str,
    ask: Callable[[HostMcpClient], Json],
    template: str = "answer.html",
    **values: Any,
) -> str:
    """Make the request and render its result. A failure commits too, to keep the wire log."""
    loop_id, requests = session.loop_id, cast(HostMcpClient, verbs().mcp(session, visitor()))
    try:
        result, fault = ask(requests), None
    except McpFault as error:
        result, fault = {}, str(error)
    record(loop_id, f"{what} in the inspector")
    db().commit()
    text = "\n\n".join(p["text"] for p in _parts(result) if isinstance(p.get("text"), str))
    raised = requests.failure
    trace = failures.describe(raised) if raised and not isinstance(raised, ToolError) else None
    values |= {"text": text, "files": list(_files(result)), "trace": trace}
    return render(template, result=result, fault=fault, longest=WHOLE, **values)


def _parts(result: Json) -> Iterator[Json]:
    """The parts of a tool's result, a resource or a prompt."""
    for key in "content", "contents", "messages":
        for entry in _objects(result.get(key)):
            part = member(entry, "content") or entry
            yield member(part, "resource") or part


def _files(result: Json) -> Iterator[tuple[str, str]]:
    """The media type and the Base64 of each."""
    for part in _parts(result):
        if isinstance(data := part.get("data") or part.get("blob"), str):
            yield str(part.get("mimeType")), data


def _objects(listed: object) -> list[Json]:
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _prompt_fields(prompt: Json) -> list[forms.Field]:
    return [
        forms.Field(str(a.get("name")), "string", a.get("required") is True, _description(a), [])
        for a in _objects(prompt.get("arguments"))
    ]


def _description(entry: Json) -> str:
    return str(entry.get("description") or "")
