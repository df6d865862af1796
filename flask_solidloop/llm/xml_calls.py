"""Finds the calls of models that write `<tool_call>` in their text."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flask_solidloop.content import storable
from flask_solidloop.exact_json import parse_float
from flask_solidloop.llm.arguments import as_text, tidy_arguments
from flask_solidloop.llm.chat import Call, Reply, ToolSpec
from flask_solidloop.llm.names import ToolNames

_CLOSE = "</tool_call>"
# A model that shows a call in a code block, or weighs one in its thoughts, is not making it.
_CALL_OR_QUOTE = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]*`|<think>.*?(?:</think>|\Z)"
    r"|(?P<call><tool_call>\s*)(?=\{|<function=|[\w./-]+\s*(?:<arg_key>|</tool_call>))",
    re.S,
)
_JSON_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_SECOND_OBJECT = re.compile(r"\s*\{")
_JSON_ENDING = re.compile(r"[ \t\r\n}]*(?:</tool_call>|\Z)")
_TAGGED_NAME = re.compile(r"(?:<function=)?([^<>\s]*)")
_TAGGED_ARGUMENT = re.compile(
    r"<parameter=([^<>]+)>(?:\r?\n)?(.*?)(?:(?:\r?\n)?</parameter>|\Z)"
    r"|<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)(?:</arg_value>|\Z)",
    re.S,
)
_ARGUMENT_ENDS = ("</parameter>", "</arg_value>")
_DECODER = json.JSONDecoder(strict=False, parse_float=parse_float)


def extract_xml_calls(reply: Reply, tools: Sequence[ToolSpec] = ()) -> None:
    """Move the calls in `reply.content` to `reply.tool_calls`.

    `tools` are those of the request: they give mapped names back, and say which values are text.
    A call that is garbled or cut off gets arguments that are not JSON, so it never runs.
    """
    text, position, kept_from = reply.content, 0, 0
    if "<tool_call>" not in text:
        return
    names = ToolNames(tool.name for tool in tools)
    schemas = {names.to_wire(tool.name): tool.input_schema for tool in tools}
    prose = []
    while match := _CALL_OR_QUOTE.search(text, position):
        position = match.end()
        if not match["call"]:
            continue
        if text.startswith("{", position):
            name, arguments, position = _json_call(text, position)
        else:
            name, arguments, position = _tagged_call(text, position, schemas)
        reply.tool_calls.append(
            Call(f"call_{secrets.token_hex(8)}", names.from_wire(storable(name)), arguments)
        )
        prose.append(text[kept_from : match.start()])
        kept_from = position
    if prose:
        reply.content = "".join([*prose, text[kept_from:]]).strip()


def tool_called_in(text: str, tools: Sequence[ToolSpec]) -> str | None:
    """The name of one of these tools that the text has a `<tool_call>` for, if any."""
    reply = Reply(text)
    extract_xml_calls(reply, tools)
    called = {call.name for call in reply.tool_calls}
    return next((tool.name for tool in tools if tool.name in called), None)


def _json_call(text: str, start: int) -> tuple[str, str, int]:
    """`{"name": ..., "arguments": {...}}`, as Hermes and Qwen write it."""
    try:
        # Parsed before the closing tag is sought, since a string may hold one.
        call, end = _decode_at(text, start)
    except (ValueError, RecursionError):
        body, end = _until_close(text, start)
        return name[1] if (name := _JSON_NAME.search(body)) else "", "", end
    arguments = as_text(call.get("arguments", call.get("parameters")))
    if _SECOND_OBJECT.match(text, end):
        return str(call.get("name") or ""), "", _until_close(text, end)[1]
    if ending := _JSON_ENDING.match(text, end):
        end = ending.end()
    return str(call.get("name") or ""), tidy_arguments(arguments, cut_off=False), end


def _decode_at(text: str, start: int) -> tuple[Any, int]:
    """Decode from a slice that doubles as needed, since an error costs by the text before it."""
    length = 1024
    while True:
        part = text[start : start + length]
        try:
            value, end = _DECODER.raw_decode(part)
            return value, start + end
        except json.JSONDecodeError as error:
            may_be_cut = error.msg.startswith("Unterminated") or error.pos > length - 16
            if len(part) < length or not may_be_cut:
                raise
        length *= 2


def _tagged_call(text: str, start: int, schemas: dict[str, Any]) -> tuple[str, str, int]:
    """`<function=name><parameter=key>` of Qwen3-Coder, or `name<arg_key>` of GLM."""
    body, end = _until_close(text, start)
    name = match[1] if (match := _TAGGED_NAME.match(body)) else ""
    if not (text.endswith(_CLOSE, start, end) or body.rstrip().endswith("</function>")):
        return name, "", end
    found = [each for each in _TAGGED_ARGUMENT.finditer(body) if each[0].endswith(_ARGUMENT_ENDS)]
    if len(found) != body.count("<parameter=") + body.count("<arg_key>"):
        return name, "", end  # A value with no end of its own may be only a part of itself.
    properties = schemas.get(name, {}).get("properties", {})
    arguments = {}
    for qwen_key, qwen_value, glm_key, glm_value in (each.groups("") for each in found):
        key = (qwen_key or glm_key).strip()
        arguments[key] = _typed(qwen_value or glm_value, properties.get(key))
    return name, tidy_arguments(as_text(arguments), cut_off=False), end


def _typed(value: str, schema: Any) -> Any:
    """Tags do not tell 42 from "42", but the tool's schema does."""
    choices = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    if not any(isinstance(c, dict) and "string" in c.get("type", ()) for c in choices):
        with suppress(ValueError, RecursionError):
            return json.loads(value, parse_float=parse_float)
    return value


def _until_close(text: str, start: int) -> tuple[str, int]:
    end = text.find(_CLOSE, start)
    return (text[start:], len(text)) if end < 0 else (text[start:end], end + len(_CLOSE))
